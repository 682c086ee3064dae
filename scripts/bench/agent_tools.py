"""Twenty tools of the kind that a coding agent offers, with the schema keywords that they use."""

from typing import Any

Schema = dict[str, Any]


def _field(kind: str, description: str, **keywords: Any) -> Schema:
    return {"type": kind, "description": description, **keywords}


def _record(required: Schema, optional: Schema | None = None) -> Schema:
    return {
        "type": "object",
        "properties": required | (optional or {}),
        "required": list(required),
        "additionalProperties": False,
    }


def _list(items: Schema, **keywords: Any) -> Schema:
    return {"type": "array", "items": items, **keywords}


def _choice(*names: str) -> Schema:
    return {"type": "string", "enum": list(names)}


TEXT, FLAG, COUNT = {"type": "string"}, {"type": "boolean"}, {"type": "integer", "minimum": 1}
PATH = _field("string", "An absolute path")
EDIT = {"old_text": TEXT, "new_text": TEXT}
TASK = _record({"title": TEXT, "status": _choice("pending", "in_progress", "done")})
QUESTION = _record({"text": TEXT, "options": _list(TEXT, minItems=2, maxItems=4)})

# Each tool's description, required parameters and optional parameters.
TOOLS: dict[str, tuple[str, Schema, Schema]] = {
    "run_command": (
        "Run a shell command in the project's folder, and return its output.",
        {"command": TEXT},
        {"timeout_ms": COUNT | {"maximum": 600_000}, "in_background": FLAG},
    ),
    "read_output": ("Read what a background command has printed.", {"job_id": TEXT}, {}),
    "stop_command": ("Stop a background command.", {"job_id": TEXT}, {}),
    "read_file": (
        "Read a text file, with line numbers.",
        {"path": PATH},
        {"first_line": COUNT, "num_lines": COUNT},
    ),
    "write_file": ("Create a file, or replace it.", {"path": PATH, "content": TEXT}, {}),
    "edit_file": (
        "Replace text that occurs once in a file.",
        {"path": PATH} | EDIT,
        {"replace_all": FLAG | {"default": False}},
    ),
    "edit_many": (
        "Make several edits to one file: all of them, or none.",
        {"path": PATH, "edits": _list(_record(EDIT), minItems=1)},
        {},
    ),
    "apply_patch": ("Apply a unified diff.", {"patch": TEXT | {"minLength": 1}}, {}),
    "list_folder": ("List a folder.", {"path": PATH}, {"ignore": _list(TEXT)}),
    "find_files": ("Find files by a glob, the newest first.", {"pattern": TEXT}, {"path": PATH}),
    "search_text": (
        "Search files for a regular expression.",
        {"pattern": TEXT},
        {"glob": TEXT, "output": _choice("lines", "files", "counts"), "ignore_case": FLAG},
    ),
    "find_symbol": (
        "Ask the language server about the symbol at a position.",
        {"query": _choice("definition", "references"), "path": PATH, "line": COUNT},
        {},
    ),
    "run_tests": (
        "Run the tests, and report those that fail.",
        {},
        {"only": {"anyOf": [TEXT, _list(TEXT), {"type": "null"}]}},
    ),
    "show_diff": (
        "Show the changes since a commit.",
        {},
        {"commit": TEXT | {"pattern": "^[0-9a-f]{7,40}$"}},
    ),
    "edit_notebook": (
        "Change one cell of a notebook.",
        {"path": PATH, "cell": COUNT, "action": _choice("replace", "insert", "delete")},
        {"source": TEXT},
    ),
    "fetch_page": ("Read a web page as Markdown.", {"url": TEXT | {"format": "uri"}}, {}),
    "search_web": ("Search the web.", {"query": TEXT}, {"domains": _list(TEXT)}),
    "update_plan": ("Replace the list of tasks that the user sees.", {"tasks": _list(TASK)}, {}),
    "ask_user": ("Ask the user to choose.", {"questions": _list(QUESTION, maxItems=4)}, {}),
    "start_agent": (
        "Give a task to another agent, and return its report.",
        {"task": TEXT},
        {"environment": {"type": "object", "additionalProperties": TEXT}},
    ),
}


def agent_tools(variant: int) -> list[Schema]:
    """In OpenAI's form. No schema of one variant equals a schema of another."""
    return [
        {
            "type": "function",
            "function": {
                "name": name,
                "description": description,
                "parameters": _record(required, optional | {f"note{variant}": TEXT}),
            },
        }
        for name, (description, required, optional) in TOOLS.items()
    ]
