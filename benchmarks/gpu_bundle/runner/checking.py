"""Check one program's results, on its first call and on the calls that replay it."""

import math

from benchmarks.gpu_bundle.runner.compare import compare

REPEATS = 4  # With the same addresses, the third call records a graph, and the fourth only launches it.


def _poison(tensor):
    """Spoil a result. The next call is given its memory, and must not pass for leaving the old values there."""
    tensor.fill_(math.nan if tensor.is_floating_point() else 85)


def _calls(program, sets, device, label, channel):
    """Call a program on some sets of inputs, all at the same addresses.

    Returns each call's results followed by its inputs, on the CPU, and how many calls had an earlier one's addresses.
    """
    inputs, kept, addresses = [x.to(device, copy=True) for x in sets[0]], [], []
    for number, values in enumerate(sets, 1):
        for place, value in zip(inputs, values):
            place.copy_(value)
        channel.step(f"call {number} of {label}, with tensors on {device}", is_call=True)
        results = program(*inputs)
        kept.append([x.to("cpu", copy=True) for x in (*results, *inputs)])
        addresses.append(tuple(x.data_ptr() if x.is_cuda else 0 for x in results))
        list(map(_poison, results))
        del results
    return kept, len(addresses) - len(set(addresses))


def check(case, listed, device, channel):
    """Send the verdict on one of a case's programs, which is called with tensors on `device`.

    Every call has new values. Inputs are compared too: the program must change them just as the model does.
    """
    channel.step("loading the program")
    program, worst, faults, repeated = case.program(listed), {}, [], 0
    for number, call in enumerate(case.calls, 1):
        label, sets = f"inputs {number}", [case.new_inputs(call) for _ in range(REPEATS)]
        outcomes, count = _calls(program, sets, device, label, channel)
        repeated += count
        if device != "cpu":  # the runtime then copies in and out
            outcomes += _calls(program, sets[:1], "cpu", label, channel)[0]
        channel.step(f"computing the results of {label} in PyTorch")
        for turn, (values, actual) in enumerate(zip([*sets, sets[0]], outcomes), 1):
            copies = [x.clone() for x in values]
            expected = [*case.eager(*copies), *copies], case.exact(values)
            for name, *tensors in zip(case.entry["compared"], actual, *expected, strict=True):
                verdict = compare(*tensors, case.entry["tolerance"])
                if "wrong" in verdict:
                    faults.append({"result": name, "inputs": number, "call": turn, **verdict})
                elif verdict["error"] >= worst.get(name, verdict)["error"]:
                    worst[name] = verdict
    status = "wrong" if faults else "right"
    channel.send(status=status, repeated_calls=repeated, errors=worst, **{"faults": faults} if faults else {})
