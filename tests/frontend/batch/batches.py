"""Batch files for tests, and two ways to run them."""

import contextlib
import json
import subprocess

from engine_core.frontend.api.config import ModelOptions, ModelPlan, ServingConfig
from engine_core.frontend.api.opening import OpenedModel, open_models
from engine_core.frontend.batch.runner import run_batch
from engine_core.proto.config import PoolConfig
from tests.processes import COMMAND


def line(custom_id, url="/v1/completions", **body):
    entry = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(entry, ensure_ascii=False)


class Batch:
    def __init__(self, folder, core, *flags):
        self.flags = flags
        self.source, self.target, self.core = folder / "in.jsonl", folder / "out.jsonl", core

    def write(self, lines):
        self.source.write_bytes("\n".join(lines).encode(errors="surrogateescape"))

    def command(self):
        files = ["-i", self.source, "-o", self.target]
        return [COMMAND, "batch", *files, *(self.flags or ["--connect", self.core.address])]

    def run(self, status=0, **options):
        result = subprocess.run(self.command(), capture_output=True, text=True, **options)
        assert result.returncode == status and "Traceback" not in result.stderr, result.stderr
        return result

    def run_here(self, open_core=None, **options):
        """In this process, which is quicker. It returns the tally."""
        options = ModelOptions(**options)

        @contextlib.contextmanager
        def opened():
            with contextlib.closing(open_core()) as client:
                yield [OpenedModel(client, ServingConfig(options))]

        if open_core:
            return run_batch(opened, self.source, self.target)
        return self.run_plans(ModelPlan(options, PoolConfig(), None, [self.core.address]))

    def run_plans(self, *plans):
        return run_batch(lambda: open_models(plans), self.source, self.target)

    @contextlib.contextmanager
    def started(self):
        """It is killed on leaving."""
        with subprocess.Popen(self.command(), stderr=subprocess.PIPE, text=True) as process:
            try:
                yield process
            finally:
                process.kill()

    def count(self):
        return self.target.read_bytes().count(b"\n") if self.target.exists() else 0

    def rows(self):
        return [json.loads(row) for row in self.target.read_bytes().splitlines()]

    def texts(self):
        return sorted(
            (str(row["custom_id"]), row["response"]["body"]["choices"][0]["text"])
            for row in self.rows()
            if not row["error"]
        )
