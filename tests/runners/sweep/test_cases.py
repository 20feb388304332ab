import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastrnn import bench
from fastrnn.factory._case import SIZES
from fastrnn.runners import nn_runners
from fastrnn.runners._sweep.cases import cross, read_cases
from fastrnn.runners._sweep.plan import make_plan
from fastrnn.runners._sweep.task import CaseSpec, Selection

from .support import QUICK


def cells(frame, name, *columns):
    rows = frame[(frame["name"] == name) & (frame["phase"] == "train")]
    return list(rows[list(columns)].fillna("").itertuples(index=False, name=None))


def test_flags_are_crossed_and_a_family_ignores_what_it_lacks(run, measured):
    crossed = "--seqLength 2 3 3 --numLayers 1 2 --option causal=true,false,no"
    result = run(bench, "--rnns", "py", "hgru", *QUICK, *crossed.split())
    assert (result.status, len(measured)) == (0, 8)
    assert cells(result.frame, "py", "seqLength", "numLayers") == [(2, 1), (2, 2), (3, 1), (3, 2)]
    assert cells(result.frame, "hgru", "seqLength", "options") == [
        *itertools.product([2, 3], ["causal=true", "causal=false"])
    ]
    heading, _, header, _, *lines = result.out.splitlines()
    assert heading.endswith(", fp32, inputSize=5 hiddenSize=8 miniBatch=3")
    assert header.split()[:5] == ["name", "seqLength", "numLayers", "options", "forward"]
    assert (lines[3].split()[:3], lines[11].split()[:3]) == (["py", "2", "2"], ["hgru", "2", "causal=false"])


def test_dtypes_are_swept_and_notes_name_their_case(run, measured):
    result = run(bench, "--rnns", "scan", "cudnn_layernorm", *QUICK, "--dtype", "fp32", "bf16")
    assert cells(result.frame, "scan", "dtype", "status") == [("fp32", "unverified"), ("bf16", "skipped")]
    assert "\nscan at dtype=bf16 (skipped): " in result.out
    assert "\ncudnn_layernorm (unverified): forward only" in result.out


def test_a_cases_file_is_filled_in_and_crossed_by_the_flags(run, measured, tmp_path):
    path = tmp_path / "cases.csv"
    path.write_text("seqLength,miniBatch,causal,seed\n2,1,false,0\n3,,,\n2,1,false,0\n")
    result = run(bench, "--rnns", "hgru", *QUICK, "--miniBatch", "4", "5", "--cases", str(path))
    expected = [(2, 1, "causal=false", 0), (3, 4, "", 17), (3, 5, "", 17)]
    assert (result.status, cells(result.frame, "hgru", "seqLength", "miniBatch", "options", "seed")) == (0, expected)
    assert "every row of the cases file sets seqLength" in result.err


@pytest.mark.parametrize(
    "text",
    [
        "hiddenSize,dtype,gateScale,valueSize\n1024,bf16,0.5,16\n8,fp32,1/16,\n",
        "\ufeffSizes;;;\r\n\r\nHIDDENSIZE;Dtype;gatescale;valuesize\r\n1024;BF16;0,5;16,0\r\n;;;\r\n8;fp32;1/16;\r\n",
        '--hiddenSize, --dtype, --option\n"1,024", bf16, gateScale=0.5 valueSize=16\n8.0, fp32, gateScale=1/16',
        "hiddenSize\tdtype\toptions\n1024\tbf16\tgateScale=0,5 valueSize=16\n8\tfp32\tgateScale=1/16\n",
    ],
)
def test_a_file_from_a_spreadsheet_reads_like_the_clean_one(tmp_path, text):
    (tmp_path / "cases.csv").write_bytes(text.encode())
    assert [(row.values, row.options) for row in read_cases(tmp_path / "cases.csv", Selection((), (), ()))] == [
        ({"hiddenSize": 1024, "dtype": "bf16"}, ("gateScale=0.5", "valueSize=16")),
        ({"hiddenSize": 8, "dtype": "fp32"}, ("gateScale=1/16",)),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1: the file is empty"),
        ("seqLength\n", "has no cases"),
        ("seqLength,hidenSize\n1,2\n", "unknown column 'hidenSize'; the nearest is 'hiddenSize'"),
        ("seqLength\n4\n\n0\n", "line 4: column seqLength: '0': expected a whole number of at least 1"),
        ("seqLength\n1.5\n", "line 2: column seqLength: '1.5' is not a whole number"),
        ("seqLength\n1.000\n", "line 2: column seqLength: '1.000' could be 1000 or 1"),
        ("seqLength,dtype\n4,fp61\n", "line 2: column dtype: unknown dtype 'fp61'; the nearest is 'fp16'"),
        ("dtype\nfp32\ntf32\n", "line 3: --dtype tf32 needs"),
        ("hiddenSize\n8\n6\n", "line 3: gla needs a hiddenSize that numHeads divides"),
        ("gateScale\n1\n-1\n", "line 3: option gateScale is '-1'"),
        ("gateScale;seed\n1.000,5x;1\n", "line 2: option gateScale is '1.000,5x'"),
        ("causal\ntrue\n", "line 2: option causal belongs to the hgru family"),
        ("options\ngateScale\n", "line 2: column options: 'gateScale' is not of the form KEY=VALUE"),
        ("gateScale,options\n1,gateScale=2\n", "line 2: column options: option gateScale is given twice"),
    ],
)
def test_a_bad_cases_file_gets_one_line(run, tmp_path, text, message):
    (tmp_path / "cases.csv").write_text(text)
    result = run(bench, "--rnns", "gla", "--cases", str(tmp_path / "cases.csv"), "--save", str(tmp_path / "saved"))
    (line,) = result.err.splitlines()
    assert (result.status, result.out, (tmp_path / "saved").exists()) == (2, "", False)
    assert message in line


def test_the_limit_counts_the_rows_of_a_file_too():
    flags = {"seqLength": range(1, 101), "dtype": ["fp32"], "seed": [0]}
    with pytest.raises(ValueError, match="has 100,001 cases"):
        cross(flags, ["causal=true,false"], [CaseSpec({})] * 500 + [CaseSpec({"seqLength": 1}, ("causal=true",))])


@given(st.fixed_dictionaries({size: st.lists(st.sampled_from([2, 4]), min_size=1, max_size=3) for size in SIZES}))
def test_each_family_gets_each_of_its_cases_once(sizes):
    selection = Selection((), ("py", "hgru", "gla", "relshift"), ())
    specs = cross({**sizes, "dtype": ["fp32"], "seed": [0]}, [], [CaseSpec({})])
    tasks = make_plan(specs, selection, torch.device("cpu")).tasks
    for family in (nn_runners[name].family for name in selection.implied):
        cases = [
            tuple(task.spec.values[size] for size in family.sizes) for task in tasks if task.families == (family.name,)
        ]
        assert sorted(cases) == sorted(set(itertools.product(*(sizes[size] for size in family.sizes))))
