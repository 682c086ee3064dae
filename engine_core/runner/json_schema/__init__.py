"""From a JSON schema to a grammar that steers a model, and a validator that judges the result.

    document   reads any draft into one dialect, with `patterns` for its regexes
    solver     turns each subschema into a union of `shapes`, which have no logic left in them
    forms      lays those out, and drops the ones that have no value
    grammar    writes the rest as Lark, with `terminals` for strings and numbers
    arguments  does the same for a tool's arguments, which need not be JSON
    validator  checks a finished value, and so catches what no grammar can enforce

Nothing here has I/O. A schema can make any of it slow, so the core runs it in `grammars.trial`.
"""
