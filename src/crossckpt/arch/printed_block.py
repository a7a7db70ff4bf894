"""DJL's printed block as --arch. The text gives the nesting and the names; the file gives kernels and biases.

A setting that neither gives is assumed, with a finding, where DJL has a default or the shapes suggest one. Where
nothing does, the error holds the same network as YAML, to be corrected.
"""

import dataclasses
import difflib
import re
from collections.abc import Iterator

from crossckpt.arch.printed_text import Printed, parse_printed
from crossckpt.containers.network_yaml.reader import read_network
from crossckpt.containers.network_yaml.writer import Line, write_lines
from crossckpt.core.errors import Mismatch, MismatchError, UnsupportedError, UsageError
from crossckpt.core.exchange import Architecture
from crossckpt.core.findings import Finding
from crossckpt.formats.djl.guessing import bare_line, pool_window, weighted_line
from crossckpt.formats.djl.records import BARE, CUSTOM, SEQUENTIAL, BlockRecord, Dialect, Sizes

_CERTAIN = {
    "ReLU": "relu", "sigmoid": "sigmoid", "Tanh": "tanh", "softPlus": "softplus", "softSign": "softsign",
    "SELU": "selu", "GELU": "gelu", "Mish": "mish_log2", "batchFlatten": "flatten", "identity": "identity",
}  # fmt: skip
_WITH_A_SETTING = {"LeakyReLU": ("leaky_relu", 0.01), "ELU": ("elu", 1.0), "Swish": ("scaled_swish", 1.0)}
_SEQUENTIAL, _PARALLEL = ("SequentialBlock", "Sequential", "Mlp"), ("ParallelBlock", "Parallel")
_WEIGHTED = re.compile(r"Linear|Conv[123]d(Transpose)?|BatchNorm|LayerNorm|LSTM|GRU|RNN|Prelu|IdEmbedding|Embedding")
_SAME_RECORD = {"TrainableWordEmbedding": "Embedding"}


def printed_architecture(text: str, source: str, dialect: Dialect | None, input_shape: Sizes | None) -> Architecture:
    root = parse_printed(text, source)
    if dialect is None:
        raise UsageError(
            f"--arch {source}: a printed block has no kernels or biases, so it needs a DJL file. Use YAML."
        )
    if mismatches := list(_mismatches(root.walk(), dialect)):
        raise MismatchError(f"the file's blocks are not those that {source} prints", mismatches)
    draft = _Draft(root, dialect, source)
    yaml = write_lines({"input": dialect.row_shape} if dialect.row_shape else {}, draft.lines)
    if draft.unknowns:
        raise UsageError(
            f"--arch {source}: neither the text nor the file tells {'; '.join(draft.unknowns)}. Check each guess below "
            f"against the Java code, save it as net.yaml, and pass --arch net.yaml.\n\n{yaml}"
        )
    architecture = read_network(yaml, f"{source} as YAML", input_shape)
    return dataclasses.replace(architecture, findings=tuple(draft.findings), has_names=False)


def _kind(printed: Printed) -> str:
    label = _SAME_RECORD.get(printed.label, printed.label)
    if len(label) > 1 and label[0].isdigit() and _WEIGHTED.fullmatch(label[1:]):
        label = label[1:]  # The 100th child's key has three digits, and DJL drops two.
    return label if _WEIGHTED.fullmatch(label) else BARE


def _mismatches(printed: list[Printed], dialect: Dialect) -> Iterator[Mismatch]:
    blocks = dialect.blocks
    kinds = [BARE if block.kind in (SEQUENTIAL, CUSTOM) else block.kind for block in blocks]
    matcher = difflib.SequenceMatcher(None, [_kind(each) for each in printed], kinds, autojunk=False)
    for change, start, end, other_start, other_end in matcher.get_opcodes():
        texts, records = printed[start:end], list(enumerate(blocks))[other_start:other_end]
        if change != "equal":
            yield from (Mismatch("missing_key", f"line {each.line}", each.label, None) for each in texts)
            yield from (Mismatch("unexpected_key", f"block {at}", None, block.kind) for at, block in records)
            continue
        for each, (_, block) in zip(texts, records, strict=True):
            if block.kind == "Linear" and each.output and each.output[-1:] != block.stored[0].shape[:1]:
                yield Mismatch("size", f"line {each.line} (Linear)", each.output[-1], block.stored[0].shape[0])


class _Draft:
    def __init__(self, root: Printed, dialect: Dialect, source: str) -> None:
        self._records = {id(each): block for each, block in zip(root.walk(), dialect.blocks, strict=True)}
        self._source = source
        self.lines: list[Line] = []
        self.findings: list[Finding] = []
        self.unknowns: list[str] = []
        self._visit(root, None, None, in_mlp=False)

    def _visit(self, printed: Printed, reads: str | None, after: Sizes | None, *, in_mlp: bool) -> None:
        """`reads` names the input unless that is the previous line. `after` is the output's shape, if known."""
        record = self._records[id(printed)]
        before, after = record.row_shape, after or self._printed_output(printed, record)
        if printed.children and (printed.label in _SEQUENTIAL or record.kind == SEQUENTIAL):
            if printed.label not in _SEQUENTIAL:
                self._assume(printed, "this subclass of SequentialBlock is taken to run its children in order")
            afters = [*(self._records[id(child)].row_shape for child in printed.children[1:]), after]
            for number, (child, shape) in enumerate(zip(printed.children, afters, strict=True)):
                self._visit(child, None if number else reads, shape, in_mlp=printed.label == "Mlp")
        elif printed.children and printed.label in _PARALLEL:
            self._parallel(printed, reads or self._last_name(), after)
        else:
            line = self._leaf(printed, record, before, after, in_mlp=in_mlp)
            line.settings |= {"from": reads} if reads else {}
            self.lines.append(line)

    def _parallel(self, printed: Printed, fork: str, after: Sizes | None) -> None:
        ends, shapes = [], set()
        for child in printed.children:
            self._visit(child, fork, None, in_mlp=False)
            ends.append(self._last_name())
            shapes.add(self._printed_output(child, self._records[id(child)]))
        word = "add" if shapes <= {after, None} else "concat"
        self.lines.append(Line(word, {"from": ends}, "guess: the merge, and whether an activation follows inside it"))
        if after is None or None in shapes:
            self.unknowns.append(f"how {printed.label} on line {printed.line} merges its branches")
        else:
            self._assume(printed, f"the shapes suggest that its merge is a plain {word}, with no activation inside")

    def _leaf(
        self, printed: Printed, record: BlockRecord, before: Sizes | None, after: Sizes | None, *, in_mlp: bool
    ) -> Line:
        label = printed.label
        if printed.children or record.stored or record.kind != BARE:
            line = None if printed.children else weighted_line(record, after)
            if line is None:
                raise UnsupportedError(
                    f"{self._source}, line {printed.line}: cannot tell what {label} computes. Use YAML."
                )
            if record.kind == "RNN":
                self.unknowns.append(f"the activation of the RNN on line {printed.line}")
            return self._assumed(printed, line)
        if label in _CERTAIN or label == "ReLU6":
            return Line(_CERTAIN[label]) if label in _CERTAIN else Line("clip", {"alpha": 0, "beta": 6})
        if pool := re.fullmatch(r"global(Max|Avg)Pool[123]d", label):
            return Line(f"global_{pool[1].lower()}_pool")
        if label == "Dropout":
            return self._assumed(printed, Line("dropout", {"rate": 0.5}, "guess: DJL's default rate of 0.5"))
        if label == "LambdaBlock" and in_mlp:
            return self._assumed(printed, Line("relu", comment="guess: Mlp's default activation, ReLU"))
        if pool := re.fullmatch(r"(max|avg)Pool[123]d", label):
            if window := before and after and pool_window(before, after):
                detail = f"guess: a kernel and stride of {window['kernel']} with no padding, which fit the shapes"
                return self._assumed(printed, Line(f"{pool[1]}_pool", window, detail))
            self.unknowns.append(f"the window of {label} on line {printed.line}")
            return Line(
                f"{pool[1]}_pool", {"kernel": 2, "stride": 2, "padding": 0}, "guess: kernel, stride and padding"
            )
        if label in _WITH_A_SETTING:
            self.unknowns.append(f"the setting of {label} on line {printed.line}")
            return Line(_WITH_A_SETTING[label][0], {"alpha": _WITH_A_SETTING[label][1]}, "guess: the number")
        self.unknowns.append(f"what {label.partition('$$')[0]} on line {printed.line} computes")
        return bare_line(before, after)

    def _printed_output(self, printed: Printed, record: BlockRecord) -> Sizes | None:
        batch = record.input_shapes[0][:1] if record.input_shapes else ()
        if record.kind == "Linear" and record.row_shape:
            return (*record.row_shape[:-1], record.stored[0].shape[0])
        if printed.label in _CERTAIN and printed.label != "batchFlatten":
            return record.row_shape
        return printed.output[1:] or None if printed.output[:1] in (batch, (-1,)) else None

    def _last_name(self) -> str:
        if not self.lines:
            return "input"
        return str(self.lines[-1].settings.setdefault("name", f"layer{len(self.lines)}"))

    def _assumed(self, printed: Printed, line: Line) -> Line:
        if line.comment:
            self._assume(printed, line.comment.removeprefix("guess: "))
        return line

    def _assume(self, printed: Printed, detail: str) -> None:
        self.findings.append(
            Finding("assumed", f"{printed.label} on line {printed.line}", f"{detail}; --arch in YAML sets it")
        )
