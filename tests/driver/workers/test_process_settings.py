"""Compiling in a process whose settings are unusual."""

import pytest
from helpers import run_script

# Its constant is far larger than a socket's buffer.
START = """
    import os, signal, socket, sys, tempfile, numpy as np, stepwell
    from pathlib import Path
    weight, type = np.arange(1 << 19, dtype="f"), f"tensor<{1 << 19}xf32>"
    (path := Path(__file__).with_suffix(".mlir")).write_text(f'''func.func @main(%x: {type}) -> {type} {{
        %w = stablehlo.constant dense<"0x{weight.tobytes().hex()}"> : {type}
        %y = stablehlo.add %x, %w : {type}
        return %y : {type} }}''')
"""
SETTINGS = {
    "a timeout for sockets": "socket.setdefaulttimeout(30)",
    "no temporary folder": "tempfile.tempdir = str(path.with_name('missing'))",
    "closed streams": "os.close(0); os.close(1); os.close(2)",
    "a daemon": "signal.signal(signal.SIGCHLD, signal.SIG_IGN); os.chdir(gone := tempfile.mkdtemp()); os.rmdir(gone)",
    "strict Python": "sys.path.append(path.parent); os.environ.update(PYTHONWARNINGS='error', PYTHONOPTIMIZE='2')",
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_compiling_works(setting, tmp_path):
    script = f"""{START}
    {SETTINGS[setting]}
    path.with_suffix(".txt").write_text(str(np.array_equal(stepwell.compile(path)(weight), 2 * weight)))
    """
    run_script(script, tmp_path, STEPWELL_CACHE_MB="0")
    assert (tmp_path / "script.txt").read_text() == "True"


@pytest.mark.parametrize(("python", "message"), [("/bin/false", "crashed at"), ("/missing", "cannot be started")])
def test_a_worker_that_never_runs_is_an_error_even_if_sigpipe_kills(python, message, tmp_path):
    script = f"""{START}
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    sys.executable = {python!r}
    try:
        stepwell.compile(path)
    except stepwell.CompileError as error:
        print(error)
    """
    assert message in run_script(script, tmp_path, STEPWELL_CACHE_MB="0")


def test_pytorch_cannot_trace_without_a_temporary_folder(tmp_path):
    script = """
        import os, tempfile, torch, stepwell
        os.environ.pop("TORCHINDUCTOR_CACHE_DIR", None)
        tempfile.tempdir = os.path.join(__file__, "missing")
        try:
            stepwell.compile(torch.neg, (torch.ones(1),))
        except stepwell.InputError as error:
            print(error)
    """
    assert "needs a writable temporary folder, which TMPDIR can name" in run_script(script, tmp_path)
