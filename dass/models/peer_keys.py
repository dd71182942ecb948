"""The peers' state-dict keys as ours. They are translated here and nowhere else."""

import re

# Replacements, made in turn. A key that becomes empty is dropped.
_PLAIN = [("conv_1x1", "conv_in")]
_DUAL = [
    ("conv_1x1_in", "conv_in"),
    (r"^stage1\.(conv_dilated_[12]|conv_fusion)\.(\d+)", r"stage1.layers.\2.\1"),
    *_PLAIN,
]
_RENAMES = {
    "dass": [(r"^pe1?\.pe$", ""), (r"^(conv_in|conv_out|layers)\.", r"stage1.\1."), *_DUAL],
    "mstcn": _PLAIN,
    "mstcn2": [(r"^PG\.", "stage1."), (r"^Rs\.", "stages."), *_DUAL],
    "asformer": [
        (r"^encoder\.", "stage1."),
        (r"^decoders\.", "stages."),
        (r"feed_forward\.layer\.0", "conv_dilated"),
        (r"att_layer\.", ""),
        *_PLAIN,
    ],
    "asrf": [
        (r"^conv_in\.", "stage1.conv_in."),
        (r"^shared_layers\.", "stage1.layers."),
        (r"^conv_cls\.", "stage1.conv_out."),
        (r"^asb\.", "stages."),
        (r"^brb\.", "boundary_stages."),
    ],
    # Its batch norms are never used.
    "bcn": [(r".*\.bn\..*", ""), (r"^stageF\.", "fusion."), (r"^bgm\.", "barriers."), *_PLAIN],
    "edtcn": [(r"^(enc[12]|dec[12]|conv_out)\.", r"stage1.\1.")],
}
# A key that only this kind has, among those not yet ruled out. DASS's own kinds share keys.
_SIGNS = {
    "bcn": r"stageF\.",
    "asformer": r"encoder\.layers\.0\.att_layer",
    "asrf": r"shared_layers\.",
    "mstcn2": r"PG\.",
    "mstcn": r"stage1\.layers\.0\.conv_1x1",
    "dass": r"(stage1\.)?(layers|conv_fusion)\.|stages\.",
    "edtcn": r"(stage1\.)?enc1\.",
}


def translate(key: str, kind: str) -> str:
    # DataParallel adds this prefix.
    key = key.removeprefix("module.")
    for pattern, replacement in _RENAMES[kind]:
        key = re.sub(pattern, replacement, key)
    return key


def recognise(keys: list[str]) -> str | None:
    for kind, sign in _SIGNS.items():
        if any(re.match(sign, key.removeprefix("module.")) for key in keys):
            return kind
    return None
