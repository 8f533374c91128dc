from helpers import run_script

SCRIPT = """
    import copy, os, subprocess, sys, torch, torch.distributed as dist
    from torch import nn

    class Model(nn.Sequential):
        def forward(self, x):  # Dynamo skips PyTorch's own frames under this wrapper
            return self[2](self[1](self[0](x)))

    rank = len(sys.argv) - 1
    other = None if rank else subprocess.Popen([sys.executable, __file__, "second"])
    dist.init_process_group("gloo", init_method=f"file://{os.path.dirname(__file__)}/store", rank=rank, world_size=2)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, batches = Model(nn.Linear(9, 33), nn.Tanh(), nn.Linear(33, 3)), torch.randn(2, 2, 5, 9)
    twin = copy.deepcopy(model)
    compiled = torch.compile(nn.parallel.DistributedDataParallel(model), backend="stepwell", options={"strict": True})
    for batch in batches:  # gradients accumulate
        compiled(batch[rank]).square().mean().backward()
        twin(batch).square().mean().backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, twin)))
    dist.destroy_process_group()
    if other:
        print(other.wait(), "stepwell.runtime.cpu.executable" in sys.modules)
"""


def test_two_processes_average_their_gradients(tmp_path):
    assert run_script(SCRIPT, tmp_path, GLOO_SOCKET_IFNAME="lo") == "0 True\n"
