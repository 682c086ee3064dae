"""The file of golden outputs, and the rule for renewing it."""

import json
from pathlib import Path

from engine_core.backends.cpu.backend import KERNEL_REVISION
from tests.golden.cases import Result

PATH = Path(__file__).with_name("outputs.json")
RENEW = "run `python -m tests.golden --renew`"


class Record:
    def __init__(self, path=PATH):
        stored = json.loads(path.read_text())
        self.path, self.revision = path, stored["kernel_revision"]
        self.results = {name: Result(*each) for name, each in stored["cases"].items()}

    def fault(self, name, result):
        """None if the result is the recorded one."""
        known = self.results.get(name)
        if self.revision != KERNEL_REVISION:
            return f"the golden outputs are of kernel revision {self.revision}: {RENEW}"
        if known and known.outputs == result.outputs:
            return None
        if not self._contradicts(name, result):
            return f"the case is new or has changed: {RENEW}"
        return (
            f"it gave {result.outputs}, and not {known.outputs}. If the arithmetic was meant to "
            f"change, raise KERNEL_REVISION and {RENEW}"
        )

    def renew(self, results):
        """Bits may not change within a revision, since its cores are taken to be alike."""
        changed = [name for name, each in results.items() if self._contradicts(name, each)]
        if changed and self.revision == KERNEL_REVISION:
            raise ValueError(f"Raise KERNEL_REVISION first, since {', '.join(changed)} changed.")
        lines = ",\n".join(f"{json.dumps(n)}: {json.dumps(each)}" for n, each in results.items())
        self.path.write_text(
            f'{{"kernel_revision": {KERNEL_REVISION}, "cases": {{\n{lines}\n}}}}\n'
        )

    def _contradicts(self, name, result):
        known = self.results.get(name)
        return bool(known) and known.inputs == result.inputs and known != result
