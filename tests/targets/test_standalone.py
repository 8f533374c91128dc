"""Object files, linked into C programs. Those for another architecture run under QEMU."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from onnx_graph import Graph
from system_tools import require_compiler, require_tool
from torch import nn

from stepwell.driver.compilation import Progress, build
from stepwell.driver.objects import write_object
from stepwell.driver.workers.lowering import Settings
from stepwell.frontends.sources import import_model
from stepwell.options import Options
from stepwell.runtime.cpu import linker
from stepwell.targets import find_target

STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
CALLER = r"""
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "net.h"

static float image[3 * 3 * 17 * 21], scores[2][3 * 37 * 131];

static void *serve(void *results) {
    net_model *model;
    int status = net_open("net.weights", 3, &model);
    for (int64_t batch = 1; batch <= 3 && !status; batch++) status = net_run(model, batch, image, results);
    net_close(model);
    if (status) fputs(net_error(status), stderr), exit(2);
    return NULL;
}

int main(void) {
    int64_t shape[3];
    pthread_t other;
    if (fread(image, sizeof image, 1, stdin) != 1) return 3;
    pthread_create(&other, NULL, serve, scores[1]);
    serve(scores[0]);
    pthread_join(other, NULL);
    if (net_shapes(3, shape) || shape[0] != 3 || shape[2] != 131 || net_shapes(10, shape) != NET_BAD_SIZE) return 4;
    return memcmp(scores[0], scores[1], sizeof scores[0]) || fwrite(scores[0], sizeof scores[0], 1, stdout) != 1;
}
"""


def linked(folder, source, *objects, target=None):
    """Build a C program, and return the command that runs it: under QEMU if this processor cannot."""
    runs_here = not target or not linker.missing(find_target(target).requirements)
    architecture = target and find_target(target).requirements[0]
    compiler, emulator = require_compiler(architecture), [] if runs_here else [require_tool(f"qemu-{architecture}")]
    (folder / "main.c").write_text(source)
    subprocess.run([*compiler, *STRICT, "main.c", *objects, "-lm", "-pthread", "-o", "main"], cwd=folder, check=True)
    return [*emulator, "./main"]


@pytest.fixture(scope="module")
def network():
    layers = nn.Conv2d(3, 35, 3, padding=1), nn.GELU(), nn.Conv2d(35, 35, 3, 2, 1, groups=35), nn.Conv2d(35, 37, 3)
    model = nn.Sequential(*layers, nn.Flatten(2), nn.LayerNorm(63), nn.Linear(63, 131), nn.Softmax(-1))
    x, options = torch.randn(3, 3, 17, 21), Options(dynamic_shapes=({0: torch.export.Dim("n", max=9)},))
    return import_model(model, (x,), options), x.numpy().tobytes(), model(x).detach().numpy()


@pytest.mark.parametrize("target", ["cpu:x86-64-v3", "cpu:aarch64", "cpu:neoverse-v1"])
def test_a_c_program_gets_the_same_answers(network, tmp_path, target):
    model, image, expected = network
    write_object(model, Settings(target, 2), tmp_path / "net.o", Progress())
    command = linked(tmp_path, CALLER, "net.o", target=target)

    def run(command):
        return subprocess.run(command, cwd=tmp_path, input=image, capture_output=True, timeout=120)

    done = run(command)
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(np.frombuffer(done.stdout, np.float32), expected.ravel(), atol=1e-6)
    weights = tmp_path / "net.weights"
    for data in (weights.read_bytes()[:-1] + b"??", weights.read_bytes()[:5000], weights.read_bytes()[::-1]):
        weights.write_bytes(data)
        assert b"truncated, or was not written with this object" in run(command).stderr
    weights.unlink()
    assert b"cannot be read" in run(command).stderr


@pytest.mark.parametrize(
    ("target", "precision", "most_error"),
    [
        ("cpu:neoverse-v2", "bf16", 0.01),
        ("cpu:neoverse-v2", "int8", 0.02),
        ("cpu:neoverse-v2", "int4", 0.15),
        ("cpu:sapphirerapids", "bf16", 0.01),
        ("cpu:sapphirerapids", "int8", 0.02),
    ],
)
def test_a_c_program_in_lower_precision(tmp_path, target, precision, most_error):
    """QEMU has Arm's matrix instructions, but no AVX-512. Without that here, the program for AMX is only linked."""
    layers = nn.Sequential(nn.Conv2d(3, 37, 3, padding=1), nn.Flatten(2), nn.Linear(357, 64), nn.Linear(64, 131))
    x, settings = torch.randn(3, 3, 17, 21), Settings(target, 2, precision=precision)
    model = import_model(layers, (x,), Options(dynamic_shapes=({0: torch.export.Dim("n", max=9)},)))
    image, expected = x.numpy().tobytes(), layers(x).detach().numpy()
    chosen = {fields.get("multiplier") for fields in build(model, settings).artifact.schedules.values()}
    assert chosen & {"amx", "smmla", "bfmmla"}
    write_object(model, settings, tmp_path / "net.o", Progress())
    command = linked(tmp_path, CALLER, "net.o", target=target)
    done = subprocess.run(command, cwd=tmp_path, input=image, capture_output=True, timeout=120)
    if command[0].endswith("qemu-x86_64"):
        assert done.returncode == 2 and b"processor" in done.stderr
        return
    assert done.returncode == 0, done.stderr
    difference = np.frombuffer(done.stdout, np.float32) - expected.ravel()
    assert 0 < np.linalg.norm(difference) < most_error * np.linalg.norm(expected)


def test_state_checks_and_sizes_from_data_in_two_programs(tmp_path):
    class Tally(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.arange(4.0))
            self.register_buffer("seen", torch.zeros(4, dtype=torch.int64))

        def forward(self, int):
            self.total.add_(1)
            self.seen[int] = int
            return self.total[int][int > 0]

    for name, source in (("1st tally", Tally()), ("negate", lambda x: -x)):
        model = import_model(source, (torch.tensor([1, 0, 3]),), Options())
        write_object(model, Settings("cpu", 2), tmp_path / f"{name}.o", Progress())
    source = r"""
        #include <stdio.h>
        #include <stdlib.h>
        #include <string.h>
        #include "1st tally.h"
        #include "negate.h"
        int main(void) {
            model_1st_tally_model *tally;
            negate_model *negate;
            float total[4], *picked;
            int64_t good[] = {3, 0, 1}, bad[3], seen[] = {7, 7, 7, 7}, count;
            if (model_1st_tally_open("1st tally.weights", 0, &tally)) return 1;
            if (negate_open("negate.weights", 1, &negate)) return 1;
            memcpy(total, model_1st_tally_state(tally, 0), sizeof total);
            for (int step = 0; step < 2; step++) {
                if (model_1st_tally_run(tally, good, total, seen, &picked, &count)) return 2;
                printf("%d %g %g\n", (int)count, picked[0], picked[1]);
                free(picked);
            }
            good[0] = -9;
            if (negate_run(negate, good, bad)) return 3;
            puts(model_1st_tally_error(model_1st_tally_run(tally, bad, total, seen, &picked, &count)));
            printf("%g %d %d %d\n", total[0], (int)seen[0], (int)seen[2], (int)seen[3]);
        }"""
    done = subprocess.run(
        linked(tmp_path, source, "1st tally.o", "negate.o"), cwd=tmp_path, capture_output=True, text=True
    )
    first, second, error, total = done.stdout.splitlines()
    assert (first, second, total) == ("2 4 2", "2 5 3", "2 0 7 3")
    assert "out of range" in error and Path(__file__).name in error


def test_dot_products_on_arm(network, tmp_path):
    model, image, expected = network
    write_object(model, Settings("cpu:aarch64-dot", 2, precision="int8"), tmp_path / "net.o", Progress())
    command = linked(tmp_path, CALLER, "net.o", target="cpu:aarch64-dot")
    done = subprocess.run(command, cwd=tmp_path, input=image, capture_output=True, timeout=120, check=True)
    assert 1e-5 < np.abs(np.frombuffer(done.stdout, np.float32) - expected.ravel()).max() / expected.max() < 0.03


def test_random_operators_draw_anew_in_each_call_and_process(tmp_path):
    g = Graph()
    x = g.input("x", "float32", "n")
    model = import_model(g.model(g.Add(x, g.RandomUniformLike(x))), None, Options())
    write_object(model, Settings("cpu", 2), tmp_path / "net.o", Progress())
    source = r"""
        #include <stdio.h>
        #include "net.h"

        int main(void) {
            net_model *model;
            float x[5] = {0, 1, 2, 3, 4}, y[2][5];
            int64_t length;
            if (net_open("net.weights", 1, &model) || net_shapes(5, &length) || length != 5) return 2;
            if (net_run(model, 5, x, y[0]) || net_run(model, 5, x, y[1])) return 3;
            return fwrite(y, sizeof y, 1, stdout) != 1;
        }
    """
    command = linked(tmp_path, source, "net.o")
    printed = b"".join(subprocess.check_output(command, cwd=tmp_path) for _ in range(2))
    draws = np.frombuffer(printed, np.float32).reshape(4, 5) - np.arange(5)
    assert len(np.unique(draws, axis=0)) == 4 and draws.min() >= 0 and draws.max() <= 1


def test_the_default_threads_follow_openmp_and_affinity(tmp_path):
    g = Graph()
    model = import_model(g.model(g.Neg(g.input("x", "float32", 5))), None, Options())
    write_object(model, Settings("cpu", 2), tmp_path / "net.o", Progress())
    source = r"""
        #include <stdio.h>
        #include "net.h"

        int main(void) {
            net_model *model;
            if (net_open("net.weights", 0, &model)) return 2;
            FILE *status = fopen("/proc/self/status", "r");
            for (int letter; (letter = getc(status)) != EOF;) putchar(letter);
        }
    """
    command, cpus = linked(tmp_path, source, "net.o"), sorted(os.sched_getaffinity(0))

    def threads(allowed, **environment):
        os.sched_setaffinity(0, allowed)
        try:
            status = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
        finally:
            os.sched_setaffinity(0, cpus)
        return int(status.partition("Threads:")[2].split()[0])

    assert (threads(cpus), threads(cpus[-1:])) == (len(cpus), 1)
    assert [threads(cpus[-1:], OMP_NUM_THREADS=text) for text in ("3", "5,2", "", "many", "-2")] == [3, 5, 1, 1, 1]


def test_complex_ports_and_a_size_from_data_in_a_loop(tmp_path):
    def function(z):
        def step(count, x):
            return count + 1, x + x[x > 0].sum()

        return torch.complex(
            torch._higher_order_ops.while_loop(lambda count, x: count < 2, step, (torch.tensor(0), z.real * 1))[1],
            z.imag,
        )

    z = torch.tensor([1 + 2j, -0.5 + 4j, -9 + 6j])
    write_object(import_model(function, (z,), Options()), Settings("cpu", 2), tmp_path / "net.o", Progress())
    source = """
    #include <stdio.h>
    #include "net.h"
    int main(void) {
        float given[] = {1, 2, -0.5f, 4, -9, 6}, result[6];
        net_model *model;
        if (net_open("net.weights", 1, &model) || net_run(model, given, result)) return 1;
        return fwrite(result, sizeof result, 1, stdout) != 1;
    }
    """
    printed = subprocess.check_output(linked(tmp_path, source, "net.o"), cwd=tmp_path)
    assert np.frombuffer(printed, np.complex64).tolist() == [4.5 + 2j, 3 + 4j, -5.5 + 6j]
