"""`stepwell chat`, and `stepwell compile` on a language model."""

import io
import sys

import pytest
from language_models import byte_tokenizer, small_model

import stepwell
from stepwell.cli.main import main


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    small_model("llama").save_pretrained(folder / "tiny-1.5")
    byte_tokenizer().save_pretrained(folder / "tiny-1.5")
    return folder


@pytest.fixture
def command(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)

    def call(line, typed=""):
        """Return what the command printed to each stream, and its error if it had one."""
        monkeypatch.setattr(sys, "argv", ["stepwell", *line.split()])
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed, newline=""))
        with pytest.raises(SystemExit) as ended:
            main()
        return *capsys.readouterr(), ended.value.code or ""

    if not (folder / "tiny-1.5.stepwell").exists():
        assert call("compile tiny-1.5 --context 96")[0].startswith("Wrote tiny-1.5.stepwell")
    return call


def test_a_conversation_from_a_folder_and_from_its_saved_file(command, folder):
    generator, expected = stepwell.load(folder / "tiny-1.5.stepwell"), ""
    messages = [{"role": "system", "content": "Brief."}]
    for line in ("Hello", "And?"):
        messages.append({"role": "user", "content": line})
        messages.append({"role": "assistant", "content": "".join(generator.chat(messages, 4, top_k=9, seed=2))})
        expected += messages[-1]["content"] + "\n"
    options = "--system Brief. --max-new-tokens 4 --top-k 9 --seed 2"
    assert command(f"chat tiny-1.5 --context 96 {options}", "Hello\n\nAnd?")[::2] == (expected, "")
    assert command(f"chat tiny-1.5.stepwell {options}", "\ufeffHello\r\nAnd?\r\n")[::2] == (expected, "")


def test_a_full_context_is_told(command):
    _, told, error = command("chat tiny-1.5.stepwell", "Hello\nMore\n")
    assert "filled the context of 96" in told and "past the context" in error


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("chat tiny-1.5.stepwell --precision int8", "compiled already"),
        ("chat tiny-1.5.stepwell --top-p 7", "top_p must"),
        ("chat missing.stepwell", "does not exist"),
        ("compile tiny-1.5 --emit object", "no object file"),
        ("compile tiny-1.5 -o tiny-1.5/model.safetensors", "the model itself"),
        ("compile net.onnx --context 9", "for a language model"),
        ("run tiny-1.5.stepwell", "holds a generator, not a program"),
    ],
)
def test_what_is_refused(command, line, message):
    assert message in command(line)[2]
