"""`chat` and `generate`, on a running server and on a model of their own."""

import os
import pty
import select
import shlex
import shutil
import subprocess
import time

import pytest
from click.testing import CliRunner

from launcher.cli import chat
from launcher.cli.answer_view import AnswerView, printable
from launcher.cli.main import launch as launch_group
from launcher.instances import live_instances
from launcher.planner import Planner
from launcher.text.parsing.events import Text
from tests.support.commands import LAUNCH, environment, serving
from tests.support.models import write_parrot
from tests.support.pooling_models import write_embedder

ANSWER = "[bold]Paris\x1b[2J"
SHOWN = "[bold]Paris\\x1b[2J"


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    return write_parrot(tmp_path_factory.mktemp("parrot"), ["<think>", "Hmm.", "</think>", ANSWER])


@pytest.fixture(scope="module")
def server(parrot, tmp_path_factory):
    """A server that only the commands of these tests can find."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        with serving(parrot) as running:
            yield running


@pytest.fixture
def invoke(server, monkeypatch):
    """Run a command in this process. One that would load a model of its own exits with 77."""

    def gather(*_, **__):
        raise SystemExit(77)

    monkeypatch.setattr(Planner, "gather", gather)
    return lambda line, stdin=None: CliRunner().invoke(launch_group, shlex.split(line), input=stdin)


def test_no_control_character_reaches_the_terminal(capsys):
    controls = "".join(map(chr, [*range(32), *range(127, 160), 0x202E]))
    assert {character for character in printable(controls) if not character.isprintable()} == {
        "\t",
        "\n",
    }
    view = AnswerView()
    for piece in ("a\r", "\nb\r", "c é"):
        view.text(piece)
    view.end_line()
    assert capsys.readouterr().out == "a\nb\\rc é\n"


def test_a_stopped_answer_stays_in_the_history_and_an_empty_one_does_not(monkeypatch):
    asked = []

    class Interrupted:
        def chat(self, messages):
            asked.append([message["content"] for message in messages])
            if len(asked) != 2:
                yield Text("Half")
            raise KeyboardInterrupt

    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr(chat, "_typed_messages", lambda: ["a", "b", "c", "/clear", "/set x", "d"])
    chat.converse(Interrupted(), [{"role": "system", "content": "S"}])
    assert asked == [["S", "a"], ["S", "a", "Half", "b"], ["S", "a", "Half", "c"], ["S", "d"]]


@pytest.mark.e2e
def test_generate_uses_the_running_server_only_for_the_same_model(invoke, parrot, server):
    for flags in ("", f"--model {parrot}", "--top-k 3 --temp 0"):
        result = invoke(f"generate Capital? {flags}")
        assert result.stdout == f"{ANSWER}\n" and server.url in result.stderr
    for flags in ("--model other/model", f"--model {parrot} --adapter-path ./a", "--kv-bits 4"):
        assert invoke(f"generate Capital? {flags}").exit_code == 77


@pytest.mark.e2e
def test_an_answer_that_was_all_thinking_prints_nothing_and_says_why(invoke):
    result = invoke("generate Capital? --max-tokens 2")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "still thinking" in str(result.exception)


@pytest.mark.e2e
def test_a_piped_chat_has_history_and_takes_the_users_defaults(invoke):
    result = invoke("chat", "\ufeffOne\r\nTwo\n/clear\nOne\n")
    assert result.stdout == f"{SHOWN}\n" * 3
    speeds = [line for line in result.stderr.splitlines() if "prompt of" in line]
    first, second, third = (int(line.split("prompt of ")[1].split()[0]) for line in speeds)
    assert first == third < second
    assert "cut off" in invoke("chat --max-tokens 2", "One\n").stderr


@pytest.mark.e2e
def test_a_chat_in_a_terminal_dims_the_thinking_and_obeys_ctrl_c_and_ctrl_d(server):
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    env = environment({"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"})

    def read_until(text):
        screen = b""
        deadline = time.monotonic() + 60
        while text.encode() not in screen:
            assert select.select([ours], [], [], max(deadline - time.monotonic(), 0))[0], screen
            screen += os.read(ours, 1)
        return screen.decode()

    process = subprocess.Popen([*LAUNCH, "chat"], env=env, **streams)
    try:
        read_until(">>>")
        os.write(ours, b"Capital?\r")
        screen = read_until("prompt of")
        assert "\x1b[2mHmm." in screen and SHOWN in screen and "\x1b[2J" not in screen
        read_until(">>>")
        os.write(ours, b"never sent\x03")
        read_until("Ctrl-D leaves.")
        read_until(">>>")
        os.write(ours, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)


@pytest.mark.slow
def test_of_several_models_one_that_generates_answers_even_without_a_template(
    invoke, parrot, tmp_path, monkeypatch
):
    base = shutil.copytree(parrot, tmp_path / "base-model")
    (base / "chat_template.jinja").unlink()
    embedder = write_embedder(tmp_path / "embedder")
    config = tmp_path / "models.toml"
    config.write_text(f'[models.embed]\nname = "{embedder}"\n[models.base]\nname = "{base}"')
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with serving(f"--config={config}") as server:
        for flags in ("", f"--config {config}", "--model base --thinking-budget 9"):
            result = invoke(f"generate - {flags}", "Capital?\n")
            assert "Using base" in result.stderr, server.log
            assert result.stdout.endswith(f"{ANSWER}\n")


@pytest.mark.e2e
def test_without_a_server_chat_loads_the_model_and_unloads_it(parrot, tmp_path):
    env = environment({"XDG_STATE_HOME": str(tmp_path)})
    command = [*LAUNCH, "chat", parrot]
    done = subprocess.run(command, input="Capital?\n", env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"{SHOWN}\n"), done.stderr
    assert live_instances(env) == []
