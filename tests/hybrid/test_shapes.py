"""Shapes, and the file that lists them."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hybrid.cli import shapes, spreadsheet
from hybrid.cli.harness.planning import request_for
from hybrid.cli.shapes import Shape, SheetError
from hybrid.dispatch.planning.op_names import Op
from hybrid.dispatch.planning.request import Request
from hybrid.dispatch.problem import ROW_SUMS
from hybrid.dispatch.problem.epilogue.activations import ACTIVATIONS
from tests.hybrid.fused import words_of
from tests.support import allowing_tf32, request_of

CLEAN = "m,n,k,dtype,layout\n4096,1024,64,bfloat16,nt\n16,50257,768,float16,nn\n"
LISTED = [Shape(4096, 1024, 64, layout="nt"), Shape(16, 50257, 768, dtype="float16")]

SAVED_AS = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "Windows code page": f"Größen\n{CLEAN}".encode("cp1252"),
    "UTF-16, big-endian": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "UTF-32": CLEAN.encode("utf-32"),
    "one no-break space of a code page": CLEAN.replace("50257", "50\xa0257").encode("cp1252"),
    "Shift-JIS title": f"注意機構の表、ソ\n{CLEAN}".encode("shift_jis"),
    "two encodings": "層\n".encode() + "слой\n".encode("cp1251") + CLEAN.encode(),
    "a note of two lines": 'note,m,n,k,dtype,layout\n"up,\nthen down" ,4096,1024,64,,nt\n'
    '5" disk,16,50257,768,fp16,\n',
    "a NUL in a title": f"My\0shapes\n{CLEAN}",
    "no last line end": CLEAN.rstrip(),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "upper case": CLEAN.upper(),
    "blank rows": CLEAN.replace("\n", "\n\n,,,,\n  \n"),
    "title": f"Shapes, from the March run\n\n{CLEAN}",
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "comment": CLEAN.replace("\n16", "\n# decoding, one user\n16"),
    "short dtypes": CLEAN.replace("bfloat16", "bf16").replace("float16", "torch.half"),
    "grouped digits": CLEAN.replace("4096", '"4,096"').replace("50257", "50\xa0257"),
    "European digits": CLEAN.replace(",", ";").replace("4096", "4.096").replace("64", "64,0"),
    "floats": CLEAN.replace("4096", "4.096E+03").replace("64", "64.0"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "two files joined": CLEAN + CLEAN,
    "other order, more columns": (
        "note,K,Layout,N,M (tokens),dtype\nup,64,nt,1024,4096,\n,768,,50257,16,fp16"
    ),
    "Markdown": "| m | n | k | dtype | layout |\n|---|---|---|---|---|\n"
    "| 4096 | 1024 | 64 | bf16 | nt |\n| 16 | 50257 | 768 | fp16 | nn |\n",
}

REFUSED = {
    "m,n\n1,2\n": "no line names the columns m, n, k",
    "": "it is empty",
    "title\nm,n,k\n": "line 2: no shapes follow the header",
    "m,n,k\n\n1,2,x\n": "line 3: k must be a whole number, not 'x'",
    "m,n,k\r\n1,2,3\r\n1,2\r\n": "line 3: k must be a whole number, not ''",
    'm,n,k,note\n1,2,3,"two\nlines"\n1.5,2,3\n': "line 4: m must be a whole number, not '1.5'",
    "m,n,k\n#N/A,2,3\n": "line 2: m must be a whole number, not '#N/A'",
    "m,n,k\n#DIV/0!,2,3\n": "line 2: m must be a whole number",
    "m,n,k\n0,2,3\n": "line 2: m must be from 1 to",
    "m,n,k\n1,-2,3\n": "line 2: n must be from 1 to",
    "m,n,k\n4,096,2,3\n": "line 2: it has 4 values, and the header has 3",
    "m;n;k\n1.000;2;3\n": "line 2: m is '1.000', which could be 1 or 1000",
    "m,n,k,M\n1,2,3,4\n": "line 1: the column m appears more than once",
    "m,n,k,dtype\n1,2,3,int4\n": "line 2: dtype must be one of",
    "m,n,k,layout\n1,2,3,row\n": "line 2: layout must be one of nn, nt, tn, tt, not 'row'",
    "m,n,k,out_dtype\n1,2,3,fp16\n": "line 2: out_dtype must be one of bfloat16, float32",
    "m,n,k,align_a\n1,2,3,3\n": "line 2: align_a must be one of 2, 4, 8, 16",
    "m,n,k,op\n1,2,3,tanh\n": "line 2: op must be matmul, or some of these in this order",
    "m,n,k,op\n1,2,3,residual_gelu\n": "not 'residual_gelu'",
    "m,n,k,op\n1,2,3,?\n": "not '?'",
    "m,n,k,op\n1,3,3,swiglu\n": "line 2: n counts gate and up together",
    "m,n,k,op\n1,2,3,reduce_sum_of_bfloat16\n": "line 2: dtype is b's",
    "m,n,k,dtype\n1,2,3,float8_e4m3fnuz\n": "line 2: dtype must be one of",
    "m,n,k,dtype\n1,2,3,int8 by e4m3\n": "line 2: dtype must be one of",
    "m,n,k,dtype,out_dtype\n1,2,3,i8,fp32\n": "line 2: out_dtype must be one of int32,",
    "m,n,k,dtype,op\n1,2,3,fp8,scaled\n": "a scaling (scaled_tensor, scaled_row",
    "m,n,k,op\n1,2,3,scaled_row\n": "line 2: dtype must be FP8 or int8 for scaled_row",
    "m,n,k,op\n1,2,3,accumulate\n": "line 2: only a scaled op can accumulate",
    "m,n,k,op\n1,2,3,grouped_bias\n": "line 2: groups and scaled batches take no bias",
    "m,n,k,dtype,op\n1,2,3,fp8,gelu\n": "line 2: op scaled_tensor_gelu is fused",
    "m,n,k,dtype,op\n1,2,3,i8,grouped\n": "line 2: int8 needs a scaling",
    "m,n,k,dtype,op\n1,2,3,i8,scaled_block\n": "line 2: int8 and grouped_k take tensor or row",
    "m,n,k,dtype,op\n1,2,3,fp8,scaled_row_1x128\n": "line 2: block scales must be",
    "m,n,k,op\n1,2,3,symmetric\n": "line 2: a symmetric product is square",
    "m,n,k,op\n2,2,3,bias_symmetric\n": "or else symmetric; not 'bias_symmetric'",
    "m,n,k,op,bias\n2,2,3,symmetric,yes\n": "line 2: a symmetric product takes no bias",
    "m,n,k,op,dtype\n2,2,3,symmetric,fp8\n": "line 2: a symmetric product takes no scales",
    "m,n,k,op,layout\n2,2,3,symmetric,nn\n": "line 2: layout must be one of nt, tn, not 'nn'",
    'm,n,k,note\n1,2,3,"up\n4,5,6,down\n': 'line 2: a quote (") is not closed',
    'm,n,k,note\n1,2,3,"up\n4,5,6,"down, last"\n7,8,9,\n': "line 2: a quote",
    'm,n,k,note\n1,2,3,up\n4,5,6,"\n7,8,9,"\n': "line 3: a quote",  # ditto marks
    'm,n,k,note\n1,2,3,"up\nx,y,z\n': "line 2: a quote",
    '"m","n","k","note"\r"1","2","3","up\r"4","5","6","down"\r': "line 2: a quote",
    'm,n,k\n1,2,3\n# next, "down\n4,5,6\n# the "end"\n': "line 3: a quote",
    'm,n,k,"note\n1,2,3\n': "line 1: a quote",
    '\n"Shapes\nm,n,k\n1,2,3\n': "line 2: a quote",
    "PK\x03\x04": "save the sheet as CSV",
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "shapes.csv"


@pytest.mark.parametrize("form", SAVED_AS)
def test_reads_files_as_people_save_them(path, form):
    saved = SAVED_AS[form]
    path.write_bytes(saved if isinstance(saved, bytes) else saved.encode())
    assert shapes.read(path) == LISTED
    shapes.record(path, {Shape(1, 2, 3, bias=True): 1})
    assert shapes.read(path) == [*LISTED, Shape(1, 2, 3, bias=True)]


@pytest.mark.parametrize(
    ("op", "key"),
    [
        ("", ""),
        ("MatMul", ""),
        ("bias", " bias"),
        ("bias_gelu", " bias gelu"),
        ("Bias + GELU (tanh)", " bias gelu_tanh"),
        ("SwiGLU", " swiglu"),
        ("gated silu", " swiglu"),
        ("bias_geglu_tanh_slopes", " bias geglu_tanh_slopes"),
        ("relu-residual", " relu_residual"),
        ("reduce_sum", " reduce_sum"),
        ("sumsq of bfloat16", " reduce_sumsq_of_bfloat16"),
    ],
)
def test_each_op_has_one_key_however_it_is_spelled(path, op, key):
    path.write_text(f"m,n,k,dtype,Op\n8,16,32,fp32,{op}\n")
    assert list(map(str, shapes.read(path))) == [f"8x16x32 float32 nn{key}"]


@pytest.mark.parametrize(
    ("dtype", "op", "key"),
    [
        ("FP8", "", "float8_e4m3fn nn scaled_tensor"),
        ("torch.float8_e4m3fn", "Scaled (rowwise)", "float8_e4m3fn nn scaled_row"),
        ("e4m3", "scaled 1x128 by 128x128", "float8_e4m3fn nn scaled_block"),
        ("fp8-e5m2", "scaled_row_tensor, fast accum", "float8_e5m2 nn scaled_row_tensor_fast"),
        ("E5M2 x E4M3", "scaled_1x128", "float8_e5m2 by float8_e4m3fn nn scaled_1x128"),
        ("e4m3/e4m3", "ragged K scaled_row", "float8_e4m3fn nn grouped_k_scaled_row"),
        ("i8", "matmul", "int8 nn"),
        ("bf16", "grouped_m", "bfloat16 nn grouped"),
    ],
)
def test_8_bit_and_grouped_shapes_have_one_key_however_they_are_spelled(path, dtype, op, key):
    path.write_text(f"m;n;k;dtype;op\n8;16;32;{dtype};{op}\n")
    assert list(map(str, shapes.read(path))) == [f"8x16x32 {key}"]


@pytest.mark.parametrize(("text", "cause"), REFUSED.items())
def test_refuses_with_the_line_and_the_cause(path, text, cause):
    path.write_bytes(text.encode())
    with pytest.raises(SheetError) as raised:
        shapes.read(path)
    assert cause in str(raised.value)
    assert str(raised.value).startswith(str(path))


def test_shapes_that_only_torch_multiplies_are_left_out_with_a_warning(path):
    path.write_text(f"{CLEAN}8,8,8,double,nn\n8,8,8,complex64,nn\n")
    with pytest.warns(UserWarning, match="its complex64 and float64 shapes are left out"):
        assert shapes.read(path) == LISTED


def test_recording_adds_counts_and_keeps_what_people_wrote(path):
    path.write_text("My shapes\nM;N;K;note\n8;16;32;first layer\n")
    unusable = {Shape(2, 2, 2, dtype="float64"): 1, Shape(0, 2, 2): 1}
    unusable |= {Shape(2, 2, 2, dtype="int8", out_dtype="int8"): 1}
    shapes.record(path, {Shape(8, 16, 32): 2, **unusable})
    shapes.record(path, {Shape(8, 16, 32): 3})
    assert path.read_text() == "My shapes\nM;N;K;note;calls\n8;16;32;first layer;5\n"


@pytest.mark.parametrize("encoding", ["shift_jis", "gbk", "utf-8", "utf-8-sig", "utf-16"])
def test_recording_changes_no_byte_but_its_own(path, encoding):
    before = '表\r\n"note", m ,n,k,calls\r\n"能, ""上""\n下" , 8,"16",32," 2"\r\n\r\n能,1,1,1'
    after = before.replace('" 2"', "5").replace("calls", "calls,batch,dtype,layout")
    after += "\r\n,4,4,4,1,1,bfloat16,nn\r\n"
    path.write_bytes(before.encode(encoding))
    shapes.record(path, {Shape(8, 16, 32): 3, Shape(4, 4, 4): 1})
    assert path.read_bytes() == after.encode(encoding)


def test_recording_keeps_the_mode_and_a_link_and_leaves_nothing_behind(path, tmp_path):
    path.write_text(CLEAN)
    path.chmod(0o600)
    (link := tmp_path / "link.csv").symlink_to(path)
    shapes.record(link, {Shape(1, 2, 3): 1})
    assert shapes.read(path) == [*LISTED, Shape(1, 2, 3)]
    assert (path.stat().st_mode & 0o777, link.is_symlink()) == (0o600, True)
    assert set(tmp_path.iterdir()) == {path, link}


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (CLEAN.encode("utf-16-le"), "save it as UTF-8"),
        (CLEAN.encode("utf-16")[:-1], "save it as UTF-8"),
        (f'{CLEAN}# the end, "at last\n'.encode(), "line 4: a quote"),
    ],
)
def test_a_file_that_adding_would_damage_is_read_but_not_recorded_in(path, saved, cause):
    path.write_bytes(saved)
    assert shapes.read(path) == LISTED
    with pytest.raises(SheetError, match=cause):
        shapes.record(path, {Shape(1, 2, 3): 1})
    assert path.read_bytes() == saved


def test_a_quote_that_takes_in_a_long_file_is_named(path):
    path.write_text('m,n,k,note\n1,2,3,"up\n' + "4096,4096,4096,down\n" * 10_000)
    with pytest.raises(SheetError, match="line 2: a quote"):
        shapes.read(path)


def test_a_long_file_parses_each_kind_of_call_once(path, monkeypatch):
    path.write_text("m,n,k,dtype\n" + "".join(f"{m},8,8,half\n" for m in range(1, 2001)))
    parsed, dtype = [], shapes._dtype
    monkeypatch.setattr(shapes, "_dtype", lambda text: parsed.append(text) or dtype(text))
    shapes._kind.cache_clear()
    assert (len(shapes.read(path)), parsed) == (2000, ["half"])


def test_a_file_is_neither_read_nor_grown_past_the_limits(path, monkeypatch):
    with pytest.raises(SheetError, match="larger than the limit of 64 MiB"):
        shapes.read("/dev/zero")
    monkeypatch.setattr(spreadsheet, "MAX_LINES", 3)
    path.write_text(CLEAN)
    with pytest.raises(SheetError, match="it would pass 3 lines"):
        shapes.record(path, {Shape(1, 2, 3): 1})
    assert shapes.read(path) == LISTED
    path.write_text(f"{CLEAN}1,2,3\n")
    with pytest.raises(SheetError, match="it has 4 lines, and the limit is 3"):
        shapes.read(path)


@pytest.mark.parametrize("text", ["import torch\n", "m,n,k\n1,2,x\n", "m,n,k,calls\n1,2,3,many\n"])
def test_recording_leaves_an_unreadable_file_alone(path, text):
    path.write_text(text)
    with pytest.raises(SheetError):
        shapes.record(path, {Shape(1, 2, 3): 1})
    assert path.read_text() == text


def test_concurrent_recorders_lose_nothing(path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda m: shapes.record(path, {Shape(m % 4 + 1, 2, 3): 1}), range(24)))
    assert sorted(line.split(",")[::6] for line in path.read_text().splitlines()[1:]) == [
        [str(m), "6"] for m in range(1, 5)
    ]


@st.composite
def calls(draw):
    """Operands that are sliced, strided, transposed and broadcast, as real programs' are."""
    m, n, k = (draw(st.sampled_from([1, 2, 7, 8, 12, 64])) for _ in range(3))
    dtype = draw(st.sampled_from([torch.bfloat16, torch.float32]))

    activation, gated = draw(st.sampled_from([None, *ACTIVATIONS])), draw(st.booleans())
    epilogue = Op(False, activation, gated and n % 2 == 0, saves_derivative=draw(st.booleans()))
    reduction = Op(row_sums=draw(st.sampled_from(ROW_SUMS)))
    fusion = draw(st.sampled_from([Op(), epilogue, reduction]))
    a_dtype = draw(st.sampled_from([dtype, torch.bfloat16])) if fusion.row_sums else dtype

    def operand(rows, cols, dtype):
        transposed = draw(st.booleans())
        lines, line = (cols, rows) if transposed else (rows, cols)
        batch, step = draw(st.sampled_from([(), (3,), (2, 3)])), draw(st.sampled_from([1, 1, 2]))
        start, pad = (draw(st.sampled_from([0, 0, 1, 4, 8])) for _ in range(2))
        whole = torch.empty(*batch, lines, start + line * step + pad, dtype=dtype, device="meta")
        view = whole[..., start : start + line * step : step]
        return view.mT if transposed else view

    bias = torch.empty(n, dtype=dtype, device="meta") if draw(st.booleans()) else None
    out_dtype = draw(st.sampled_from([None, torch.float32]))
    residual = torch.empty(m, 1, dtype=dtype, device="meta") if draw(st.booleans()) else None
    a, b = operand(m, k, a_dtype), operand(k, n, dtype)
    with allowing_tf32(draw(st.booleans())):
        return request_of(a, b, bias, out_dtype=out_dtype, residual=residual, fusion=fusion)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(calls())
def test_a_recorded_call_is_tuned_under_its_own_shape(tmp_path_factory, request_):
    path, shape = tmp_path_factory.getbasetemp() / "one.csv", Shape.of(request_.problem)
    path.unlink(missing_ok=True)
    shapes.record(path, {shape: 1})
    (listed,) = shapes.read(path)
    problem = request_for(listed).problem
    assert Shape.of(problem) == shape
    assert (words_of(problem), problem.dtype) == (
        words_of(request_.problem),
        request_.problem.dtype,
    )
    assert problem.matrices.keys() == request_.problem.matrices.keys()


@pytest.mark.parametrize(
    ("size", "strides", "key"),
    [
        ((8, 24), (24, 1), "8x8x24 bfloat16 nt symmetric"),
        ((8, 24), (1, 8), "8x8x24 bfloat16 tn symmetric"),
        ((3, 8, 24), (192, 24, 1), "3*8x8x24 bfloat16 nt symmetric"),
        ((8, 24), (25, 1), "8x8x24 bfloat16 nt symmetric align_a=2 align_b=2"),
        ((8, 1), (1, 1), "8x8x1 bfloat16 tn symmetric"),
    ],
)
def test_a_symmetric_call_is_recorded_and_tuned_as_one(path, size, strides, key):
    x = torch.empty_strided(size, strides, dtype=torch.bfloat16, device="meta")
    shapes.record(path, {Shape.of(Request.of(x, x.mT).problem): 1})
    (listed,) = shapes.read(path)
    assert Shape.of(request_for(listed).problem) == listed
    assert listed.tuning_keys == (key, key.replace(" symmetric", ""))


def test_a_square_product_is_not_symmetric_unless_its_op_says_so(path):
    path.write_text("m,n,k,layout,symmetric\n8,8,24,nt,yes\n")
    (listed,) = shapes.read(path)
    assert listed.tuning_keys == ("8x8x24 bfloat16 nt",)
    assert not request_for(listed).problem.symmetric


def scaled_and_grouped(m, n, k):
    """Every such shape of these sizes that a file may list."""
    groups = "", "grouped", "grouped_n", "grouped_k"
    granularities = "tensor", "row", "row_tensor", "tensor_row", "row_fast", "block", "1x128"
    scalings = "", *(f"scaled_{granularity}" for granularity in granularities)
    endings = "", "bias", "accumulate", "bias_accumulate"
    dtypes = "fp16", "int8", "e5m2 by e4m3"
    found = set()
    for *op, dtype, batch in itertools.product(groups, scalings, endings, dtypes, "13"):
        with contextlib.suppress(ValueError):
            sizes = map(str, (m, n, k))
            found.add(shapes.parse(*sizes, batch=batch, dtype=dtype, op=" ".join(op).strip()))
    return sorted(found, key=str)


def test_no_two_scaled_or_grouped_calls_share_a_shape():
    listed = scaled_and_grouped(130, 257, 300)
    assert len(listed) > 100
    assert [Shape.of(request_for(shape).problem) for shape in listed] == listed


@pytest.mark.parametrize("sizes", [(1, 1, 1), (1, 130, 200), (130, 1, 200), (130, 130, 100)])
def test_a_small_scaled_or_grouped_call_is_recorded_under_its_own_shape(path, sizes):
    recorded = {Shape.of(request_for(shape).problem): 1 for shape in scaled_and_grouped(*sizes)}
    shapes.record(path, recorded)
    assert [Shape.of(request_for(shape).problem) for shape in shapes.read(path)] == list(recorded)


@pytest.mark.parametrize(
    "shape", [Shape(64, 50257, 1003), Shape(8, 8, 8, 5, "tf32", "tt"), Shape(1, 9, 7, layout="nt")]
)
def test_sizes_alone_describe_tensors_of_their_own(shape):
    assert Shape.of(request_for(shape).problem) == shape
