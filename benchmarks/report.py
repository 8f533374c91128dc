"""Tables and a chart from the figures of `benchmarks.compare`."""

from statistics import geometric_mean

TITLES = {
    "eager": "Eager",
    "inductor": "Inductor",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "stepwell_compile": "`stepwell.compile`",
    "stepwell_freeze": "`freeze`",
    "stepwell_live": "Live weights",
    "stepwell_onnx": "Stepwell from ONNX",
}
COLOURS = dict(zip(TITLES, ("#c9c9c9", "#a0a0a0", "#777777", "#4d4d4d", "#0b5cad", "#3f8fdc", "#9cc7f0", "#2a9d8f")))


def table(header, rows):
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def tables(results):
    engines = list(next(iter(results.values())))
    ours = [engine for engine in engines if engine.startswith("stepwell")]

    def by_model(field, style, columns):
        rows = [[name, *(format(row[engine][field], style) for engine in columns)] for name, row in results.items()]
        return table(["Model", *(TITLES[engine] for engine in columns)], rows)

    def ratios(title, field, peers):
        def cell(engine):
            each = [min(row[peer][field] for peer in peers) / row[engine][field] for row in results.values()]
            return f"{geometric_mean(each):.2f}x (least {min(each):.2f}x)"

        return [[title, *map(cell, ours)]] if set(peers) <= set(engines) else []

    summary = [
        *ratios("Speed over eager", "ms", ["eager"]),
        *ratios("Speed over Inductor", "ms", ["inductor"]),
        *ratios("Speed over the faster of ONNX Runtime and OpenVINO", "ms", ["onnxruntime", "openvino"]),
        *ratios("Speed over the fastest of those three", "ms", ["inductor", "onnxruntime", "openvino"]),
        *ratios("Speed over `stepwell.compile` from PyTorch", "ms", ["stepwell_compile"]),
        *ratios("First result, sooner than Inductor's", "first_seconds", ["inductor"]),
    ]
    return "\n\n".join(
        [
            "Milliseconds for one call:",
            by_model("ms", ".2f", engines),
            "Seconds to the first result:",
            by_model("first_seconds", ".1f", [engine for engine in engines if engine == "inductor"] + ours),
            "Largest error, as a share of eager's largest output:",
            by_model("error", ".0e", ours),
            table(["Geometric mean", *(TITLES[engine] for engine in ours)], summary),
        ]
    )


def chart(results, path):
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams["svg.fonttype"] = "none"
    engines = list(next(iter(results.values())))
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes, width = figure.subplots(), 0.85 / len(engines)
    for number, engine in enumerate(engines):
        positions = [group + (number - (len(engines) - 1) / 2) * width for group in range(len(results))]
        speeds = [row[engines[0]]["ms"] / row[engine]["ms"] for row in results.values()]
        label = TITLES[engine].strip("`")
        label = f"Stepwell, {label.lower()}" if engine in ("stepwell_freeze", "stepwell_live") else label
        axes.bar(positions, speeds, width, label=label, color=COLOURS[engine])
    axes.set_xticks(range(len(results)), list(results))
    axes.set_ylabel(f"Speed relative to {TITLES[engines[0]].lower()}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, metadata={"Date": None})
