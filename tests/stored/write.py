"""Write the stored data with the texpr on PYTHONPATH. Run `python -m tests.stored.write OUTPUT_DIRECTORY`.

The committed files come from texpr 0.1.0 (commit c48d953). Regenerating them would invalidate their tests.
"""

import json
import os
import sys
from pathlib import Path

import texpr as tx
from tests.stored.definitions import DEFINITIONS
from tests.stored.studies import STUDIES, TARGET_FACTORIES, THREAD_COUNT, TRIAL_COUNT, run_study
from texpr.driver.database import compute_definition_key

MANUAL_SCHEDULES = [
    (
        "typed_pool",
        "host",
        "s['Y'].split('w', 8)",
        "s['Y'].reorder('w.outer', 'kh', 'kw', 'w.inner')",
        "s['Y'].vectorize('w.inner')",
        "s['Y'].parallel('c')",
    ),
    (
        "typed_stencil",
        "host",
        "s['B'].tile('y', 'x', 2, 4)",
        "s['B'].fuse('y.outer', 'x.outer')",
        "s['B'].unroll('x.inner')",
        "s['A'].compute_inline()",
        "s['A'].compute_root()",
        "s['A'].split_storage('j', 4)",
        "s['A'].prefetch('x0', 'i', 2)",
    ),
    (
        "typed_stencil",
        "host",
        "s['B'].split('y', 3)",
        "s['A'].compute_at('B', 'y.inner')",
        "s['A'].store_at('B', 'y.outer')",
        "s['A'].buffer('local')",
    ),
    (
        "typed_stencil",
        "host",
        "s['A'].compute_at('B', 'y')",
        "s['A'].store_root()",
        "s['B'].cache_write().compute_at('B', 'y')",
    ),
    (
        "typed_stencil",
        "host",
        "s['A'].reorder_storage(s['A'].skew_storage('i', 'j'), 'i')",
        "s['A'].cache_read('x0', axes=['j', 'i'])",
        "s['B'].regroup('x', 4)",
    ),
    ("typed_siblings", "host", "s['B'].compute_with('A', 'i')"),
    ("typed_siblings", "host", "s['A'].hoist('i')"),
    ("typed_wavefront", "host", "s['D'].skew('i', 'j')"),
    ("typed_row_max", "host", "s['M'].rfactor(s['M'].split('k', 8)[0])"),
    ("typed_row_max", "host", "s['M'].tree('k')"),
    ("typed_row_max", "host", "s['M'].speculate('i')"),
    *(("typed_box_filter", "host", f"s['W'].separate('v', {method!r})") for method in ("direct", "doubling", "blocks")),
    ("sort", "host", "s.stages[0].algorithm('merge', lanes=8)"),
    ("sort", "host", "s.stages[0].algorithm('network')"),
    ("topk", "host", "s.stages[0].algorithm('threshold', lanes=8)"),
    ("argmax", "host", "s.stages[0].algorithm('pairs')"),
    ("argmax", "host", "s.stages[0].algorithm('blocks', size=16)"),
    ("int8_matmul", "host", "s['M'].algorithm('words', size=2)"),
    ("half_matmul", "davinci", "s['C'].tensorize('i0', 'mad')"),
    ("half_topk", "davinci", "s.stages[0].algorithm('proposal')"),
    (
        "typed_stencil",
        "davinci",
        "s['B'].split('y', 4)",
        "s['B'].parallel('y.outer')",
        "s['B'].vectorize('y.inner')",
        "copy = s['B'].cache_read('A', 'ub')",
        "copy.compute_at('B', 'y.outer')",
        "copy.buffer('ub', double=True)",
    ),
    (
        "int8_matmul",
        "pim",
        "parts = s['M'].rfactor(s['M'].split('k', 128)[0])",
        "s['M'].split('i0', 3)",
        "s['M'].parallel('i0.outer')",
        "s['M'].vectorize('i0.inner')",
        "parts.compute_at('M', 'i0.outer')",
        "parts.reorder('k.outer', 'i0', 'i1')",
        "parts.parallel('k.outer')",
        "parts.vectorize('i0')",
    ),
]
AUTOMATIC_SCHEDULES = {
    "avx512": "max_pool_wide conv_constant attention argmax_by_sort layer_norm symbolic_matmul onnx_network",
    "avx2": "max_pool avg_pool conv_depthwise matmul topk var int8_matmul typed_wavefront symbolic_softmax",
    "arm": "typed_pool argsort einsum cumsum scatter_add typed_siblings symbolic_max_pool",
    "davinci": "half_softmax half_matmul half_max_pool half_topk typed_stencil",
    "pim": "int8_matmul matmul_constant max_pool",
}


def describe_definition(name):
    outputs, _ = DEFINITIONS[name]()
    schedule = tx.Schedule(outputs)
    return {
        "name": name,
        "key": compute_definition_key([tensor.buffer for tensor in schedule.outputs]),
        "stages": {stage.name: [axis.name for axis in stage.axes] for stage in schedule.stages},
    }


def iterate_schedules():
    for name, target_name, *statements in MANUAL_SCHEDULES:
        schedule = tx.Schedule(DEFINITIONS[name]()[0])
        exec("\n".join(statements), {"s": schedule})
        yield {"name": name, "target": target_name, "origin": "manual", "json": schedule.to_json()}
    for target_name, definition_names in AUTOMATIC_SCHEDULES.items():
        for name in definition_names.split():
            schedule = tx.auto_schedule(DEFINITIONS[name]()[0], TARGET_FACTORIES[target_name]())
            yield {"name": name, "target": target_name, "origin": "automatic", "json": schedule.to_json()}


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def write_stored_data(output_directory):
    os.environ["TEXPR_NUM_THREADS"] = THREAD_COUNT
    write_records(output_directory / "definitions.jsonl", map(describe_definition, DEFINITIONS))
    write_records(output_directory / "schedules.jsonl", iterate_schedules())
    identities = {name: create_target().identity for name, create_target in TARGET_FACTORIES.items()}
    (output_directory / "identities.json").write_text(json.dumps(identities, indent=1) + "\n")
    for name, target_name in STUDIES:
        run_study(name, target_name, output_directory / "tuning.sqlite", TRIAL_COUNT)


if __name__ == "__main__":
    write_stored_data(Path(sys.argv[1]))
