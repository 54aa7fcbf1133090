"""Run `launch` in a subprocess, as users do."""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
LAUNCH = [sys.executable, "-m", "launcher"]


def environment(extra=None):
    """Return this process's environment with `extra`, and the repository on PYTHONPATH."""
    extra = dict(extra or {})
    path = os.pathsep.join(
        filter(None, [extra.pop("PYTHONPATH", ""), str(ROOT), os.getenv("PYTHONPATH")])
    )
    return {**os.environ, "PYTHONPATH": path, **extra}


def launch(*arguments, env=None, cwd=None):
    """Run a `launch` command to its end. A traceback fails the test."""
    command = [*LAUNCH, *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, env=environment(env), cwd=cwd, timeout=240
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def eventually(condition, seconds=60):
    """Poll `condition` until its result is true, and return that result."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.03)
    return result


@dataclass
class Server:
    """A running `launch` process, with clients for it."""

    process: subprocess.Popen
    log_path: Path
    url: str = ""

    @property
    def log(self):
        return self.log_path.read_text()

    @property
    def openai(self):
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="unused", max_retries=0, timeout=120
        )

    @property
    def anthropic(self):
        import anthropic  # it is slow to import, and few tests need it

        return anthropic.Anthropic(base_url=self.url, api_key="unused", max_retries=0, timeout=120)

    @property
    def engine(self):
        """The engine's process."""
        children = psutil.Process(self.process.pid).children()
        (engine,) = [
            child for child in children if "grammar_checker" not in " ".join(child.cmdline())
        ]
        return engine

    def get(self, path, **options):
        return self.http.get(path, **options)

    def post(self, path="/v1/completions", **body):
        return self.http.post(path, json=body)

    def stream(self, **body):
        return self.http.stream("POST", "/v1/completions", json={"stream": True, **body})

    def metric(self, name):
        """Return the sum of all samples of the metric `launch_<name>`."""
        families = text_string_to_metric_families(self.get("/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"launch_{name}"
        )


@contextmanager
def serving(model, *arguments, cwd=None, env=None, on_start=lambda process: None):
    """Start `launch serve` on a free port, and yield it once it is ready."""
    with NamedTemporaryFile() as log:
        command = [*LAUNCH, "serve", str(model), "--port", "0", *map(str, arguments)]
        process = subprocess.Popen(command, stderr=log, env=environment(env), cwd=cwd)
        server = Server(process, Path(log.name))
        try:
            on_start(process)
            eventually(lambda: "Ready at" in server.log or process.poll() is not None, 120)
            assert process.poll() is None, server.log
            server.url = re.search(r"Ready at (\S+)/v1", server.log)[1]
            limits = httpx.Limits(max_connections=None)
            with httpx.Client(
                base_url=server.url, timeout=120, limits=limits, trust_env=False
            ) as server.http:
                yield server
            assert "Traceback" not in server.log, server.log
        finally:
            with suppress(psutil.Error):
                for child in psutil.Process(process.pid).children():
                    child.kill()
            process.kill()
            process.wait()
