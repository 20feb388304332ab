"""Faulty and honest LSTMs, scans, GLAs and delta rules, for the tests and for measure_verifier.py."""

from dataclasses import dataclass
from functools import partial

from fastrnn.factory import Case
from fastrnn.factory._case import DTYPES
from fastrnn.runners import RNNRunner, nn_runners
from fastrnn.runners._select.selection import in_family_of

from . import anywhere, delta, gla, lstm, scan

# Round sizes, as people test with. Faults at the edges do not show here.
SIZES = {"seqLength": 48, "numLayers": 1, "inputSize": 32, "hiddenSize": 32, "miniBatch": 4, "numHeads": 2}


@dataclass(frozen=True)
class Variant:
    control: str
    kind: str  # of fault, or "honest"
    name: str
    make: object  # a new forward for each bundle, as some faults keep state
    gate: str | None = None  # the family's option

    @property
    def layers(self):
        return 2 if self.name in ("layer weights reused", "PyTorch's own") else 1

    @property
    def keywords(self):
        """For its case."""
        return {"numLayers": self.layers} | ({"gate": self.gate} if self.gate else {})

    @property
    def group(self):
        """Those of one group share their oracles."""
        return "-".join(map(str, [self.family.name, *self.keywords.values()]))

    @property
    def family(self):
        return nn_runners[self.control].family

    def runner(self):
        """As if a user had given it to --rnns."""

        def creator(**keywords):
            bundle = nn_runners[self.control].creator(**keywords)
            forward = self.make()
            return bundle._replace(forward=lambda *inputs: forward(*inputs, *bundle.params))

        return in_family_of(nn_runners[self.control], RNNRunner(self.name, creator))

    def __str__(self):
        return f"{self.family.name}: {self.name}" + (f", gate={self.gate}" if self.gate else "")


def case_of(precision, seed, device="cpu", **sizes):
    return Case.of(**SIZES | sizes, device=device, dtype=DTYPES[precision], seed=seed)


def _own_variants(control, module, faults, gate=None):
    for kind, names in faults.items():
        for name in names:
            yield Variant(control, kind, name, lambda name=name: partial(module.forward, fault=name), gate)
    for name, forward in module.HONEST.items():
        yield Variant(control, "honest", name, lambda forward=forward: forward, gate)


def _variants(control, module):
    yield from _own_variants(control, module, module.FAULTS)
    for name, (kind, plant) in anywhere.FAULTS.items():
        yield Variant(control, kind, name, partial(plant, module.forward, module.TIME))


_ALL = [
    *_variants("cudnn", lstm),
    Variant("vl_cudnn", "State", "leak across packed sequences", lambda: partial(lstm.packed, leaks=True)),
    Variant("vl_cudnn", "honest", "one sequence after another", lambda: lstm.packed),
    *_variants("scan_naive", scan),
    *_variants("gla_naive", gla),
    *_variants("delta_naive", delta),
    *_own_variants("delta_naive", delta, delta.CHANNEL_FAULTS, gate="channel"),
]
FAULTS = [variant for variant in _ALL if variant.kind != "honest"]
HONEST = [variant for variant in _ALL if variant.kind == "honest"]
