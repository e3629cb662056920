"""Labels and config files, as editors and spreadsheets save them."""

import contextlib
from dataclasses import fields
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantizer import DataError, OptionError, Options
from quantizer.cli import labels
from quantizer.cli.config import read_config, read_settings
from quantizer.cli.parser import build_parser

ROOT = Path("val")
IMAGES = [ROOT / "a.jpg", ROOT / "sub/é b.png", ROOT / "x/duplicate.jpg", ROOT / "y/duplicate.jpg"]


def read_table(directory, content, classes=None):
    (directory / "labels.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return labels.read_labels(directory / "labels.csv", ROOT, IMAGES, classes)


@pytest.mark.parametrize(
    "content",
    [
        "file,label\na.jpg,7\nsub/é b.png,12\n",
        "\ufeffFile;Label;\r\na.jpg;7,00;\r\n;;\r\nsub\\é b.png;12,00;",
        "Validation set, March\n\nlabel\tnote\tfile name\n7\tx\ta.jpg\n12.0\t\te\u0301 b.png\n",
        'sep=,\r"a.jpg", "7"\r"val/sub/é b.png", "12"\r',
        'a.jpg 7\n# a remark\n"é b.png"  12\n',
        "image_id,class\na,7\né b,12\n",
        "a.jpg;7.00E+00\nsub/é b.png;1,2e1\n",
        "C:\\old name\\a.jpg,7\nC:\\old name\\sub\\é b.png,12\n",
    ],
)
def test_table_formats(tmp_path, content):
    assert read_table(tmp_path, content) == {IMAGES[0]: 7, IMAGES[1]: 12}


def test_class_names(tmp_path):
    (tmp_path / "classes.txt").write_bytes(b"\xef\xbb\xbfcat\r\ncrane\r\ndog \r\ncrane\r\n\r\n")
    classes = labels.read_classes(tmp_path / "classes.txt")
    assert classes == {"cat": 0, "dog": 2}
    assert read_table(tmp_path, "a.jpg,dog", classes) == {IMAGES[0]: 2}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("file,label\nmissing.jpg,1", "line 2: val has no images named 'missing.jpg'"),
        ("duplicate.jpg,1", "has 2 images"),
        ("a.jpg,1\na.jpg,2", "line 2: a.jpg has the label 2 here and 1 above"),
        ("a.jpg,cat", "add --classes"),
        ("a.jpg;1.000", "not a class number"),
        ("a.jpg,-1", "not a class number"),
        ("a.jpg,2.815E+02", "not a class number"),
        ("a.jpg,1.23E+03", "not a class number"),
        ("other/é b.png,1", "no images named"),
        ("z/duplicate.jpg,1", "no images named"),
        ("val/a.jpg,1\ntrain/x/duplicate.jpg,2", "line 2: val has no images named"),
        ("file,label\na.jpg", "the label ''"),
        ("a.jpg,1,2", "headed file and label"),
        ("", "labels none"),
        ("a.jpg,1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_invalid_table_is_rejected(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        read_table(tmp_path, content)


def test_path_in_a_sibling_directory_does_not_match(tmp_path):
    for name in ("cats", "dogs"):
        (tmp_path / name).mkdir()
    (tmp_path / "labels.csv").write_text("cats/1.jpg,0")
    with pytest.raises(DataError, match="no images named"):
        labels.read_labels(tmp_path / "labels.csv", tmp_path / "dogs", [tmp_path / "dogs/1.jpg"], None)


def test_subdirectories_are_indexed_only_if_unambiguous():
    assert labels.index_subdirectories(["dog", "cat"], 2, None) == {"cat": 0, "dog": 1}
    assert labels.index_subdirectories(["10", "2"], 1000, None) == {"10": 10, "2": 2}
    with pytest.raises(DataError, match="--classes"):
        labels.index_subdirectories(["dog", "cat"], 1000, None)


def load_config(directory, content):
    (directory / "q.toml").write_bytes(content.encode())
    return read_config(directory / "q.toml")


def test_config_with_bom_and_crlf(tmp_path):
    content = '\ufeffweight_bits = 4\r\n[overrides."layer1.*"]\r\nskip = true\r\n[images]\r\nshape = [1, 8, 8]'
    options = {"weight_bits": 4, "overrides": {"layer1.*": {"skip": True}}}
    assert load_config(tmp_path, content) == (options, {"shape": [1, 8, 8]})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("weight-bits = 4", "Did you mean 'weight_bits'"),
        ("[overides.fc]", "Did you mean 'overrides'"),
        ("[overrides.fc]\nskipp = true", "Did you mean 'skip'"),
        ("[overrides.layer1.conv]\nskip = true", "needs quotes"),
        ("[images]\nmeans = [0]", "Did you mean 'mean'"),
        ("mean = [0]", r"under \[images\]"),
        ("[images]\nseed = 1", "at the top"),
        ("[images]\nmean = 'a'", "list of numbers"),
        ("weight_bits = '4'", "must be one of"),
        ("target = dpu", "not valid TOML.*line 1"),
    ],
)
def test_invalid_config_is_rejected(tmp_path, content, message):
    with pytest.raises(OptionError, match=f"q.toml.*{message}"):
        load_config(tmp_path, content)


def test_overrides_accumulate(tmp_path):
    load_config(tmp_path, "[overrides]\n'*' = {weight_bits = 6}\nfc = {weight_bits = 4}")
    flags = ["--overrides", '{"fc": {"activation_bits": 16}}', "--overrides", 'overrides={"head": {"skip": True}}']
    arguments = build_parser().parse_args(["inspect", "m", "--config", str(tmp_path / "q.toml"), *flags])
    options, _ = read_settings(vars(arguments))
    assert options.get_overrides("head", ())["skip"]
    assert options.get_overrides("fc", ()) == {"weight_bits": 4, "activation_bits": 16}
    assert options.get_overrides("conv", ()) == {"weight_bits": 6}


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        ("activation_bits = 'none'\nblock_size = 32\n[overrides]\nfc = {activation_bits = 8, dynamic = true}", []),
        (
            "activation_bits = 16\nblock_size = 'none'",
            [
                "--activation-bits=none",
                "--block-size=32",
                '--overrides={"fc": {"activation_bits": 8, "dynamic": True}}',
            ],
        ),
    ],
)
def test_options_for_language_models(tmp_path, content, flags):
    load_config(tmp_path, content)
    arguments = build_parser().parse_args(["inspect", "m", "--config", str(tmp_path / "q.toml"), *flags])
    overrides = {"fc": {"activation_bits": 8, "dynamic": True}}
    assert read_settings(vars(arguments))[0] == Options(activation_bits=None, block_size=32, overrides=overrides)


def test_every_option_has_a_flag_without_a_default(capsys):
    names = {field.name for field in fields(Options)} - {"inputs", "metric", "max_drop", "distributed"}
    assert not names & vars(build_parser().parse_args(["quantize", "m", "d", "-o", "o"])).keys()
    with pytest.raises(SystemExit):
        build_parser().parse_args(["quantize", "--help"])
    help_text = capsys.readouterr().out
    assert all(f"--{name.replace('_', '-')}" in help_text for name in names)


VALUES = st.sampled_from(
    ["4", "-1", "0.5", "nan", "1e999", "9" * 400, "true", "''", "'a'", "[]", "[1, 'a']", "{}", "{a=1}"]
)
KEYS = st.sampled_from([field.name for field in fields(Options)] + ["images", "overrides.a", "overrides.a.skip"])
IMAGE_KEYS = st.sampled_from([f"images.{name}" for name in ("shape", "resize", "crop", "mean", "std")])


@given(st.dictionaries(KEYS | IMAGE_KEYS, VALUES | VALUES.map("[{}]".format), max_size=2))
def test_fuzzed_config_raises_only_option_error(tmp_path, entries):
    with contextlib.suppress(OptionError):
        options, _ = load_config(tmp_path, "\n".join(f"{key} = {value}" for key, value in entries.items()))
        assert Options(**options).weight_bits in (4, 8)


@given(st.lists(st.sampled_from(["a.jpg", "file", "label", "7", "²", ",", ";", " ", '"', "\n", "\0", "/"])))
def test_fuzzed_table_raises_only_data_error(tmp_path, pieces):
    with contextlib.suppress(DataError):
        assert read_table(tmp_path, "".join(pieces)).keys() == {IMAGES[0]}
