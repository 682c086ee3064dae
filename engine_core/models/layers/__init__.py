"""What a decoder's layers are made of: mixers, which look across tokens, and MLPs.

Each kind of part is a spec, which is plain data, and a class that holds its weights and runs it.
"""
