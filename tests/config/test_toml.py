import numpy as np
import pytest

import eightfold as ef
from eightfold import quanters

TEXT = """version = 1
target = "tensorrt"
effort = "high"
weight = { quanter = "MinMax", bits = 4 }

[[rules]]
name = "Tête*"
activation = "float"
"""


def loaded(tmp_path, content):
    path = tmp_path / "my cönfig.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return ef.QuantConfig.load(path)


def test_every_setting_survives(tmp_path):
    config = ef.QuantConfig(
        quanters.Percentile(99.9, symmetric=True),
        None,
        target="tensorrt",
        effort="fast",
        integer_io=True,
        float16=True,
        min_weight_elements=64,
        calibration_share=0.5,
    )
    config.add_layer_config("block/conv", quanters.FixedRange(-1, 2.5), ef.AUTO)
    config.add_name_config(
        ['a "b"', "c\\d\n"], quanters.FakeQuanterWithAbsMaxObserver(0.5, 4), inputs=[0, 2]
    )
    config.add_type_config("Gemm", weight=quanters.AbsmaxObserver(quant_bits=3))
    config.add_customized_leaf("Block")
    config.save(tmp_path / "config.toml")
    again = ef.QuantConfig.load(tmp_path / "config.toml")
    assert again.details() == config.details()
    assert again.to_toml() == config.to_toml()


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.replace("tensorrt", "TensorRT").replace("high", "HIGH").replace("MinMax", "min_max"),
        TEXT.replace("float", "None").replace("target", "Target").replace("rules", "Rules"),
        TEXT.replace("version = 1\n", ""),
    ],
    ids=["bom", "crlf", "cr", "word case", "key case", "no version"],
)
def test_files_as_people_save_them(tmp_path, content):
    expected = ef.QuantConfig(weight=quanters.MinMax(bits=4), target="tensorrt", effort="high")
    expected.add_name_config("Tête*")
    assert loaded(tmp_path, content) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.encode("utf-16"), "is not UTF-8 text. Save it again as UTF-8."),
        ('taget = "x"', "unknown key 'taget'. Nearest: 'target'"),
        ('weight = { quanter = "MinMax", bit = 4 }', "unknown key 'bit'. Nearest: 'bits'"),
        ('weight = "MinMaks"', "Nearest: 'MinMax'"),
        ('weight = { quanter = "MinMax", bits = "4" }', "2 to 8 bits"),
        ('[[rules]]\nnames = "x"', "rule 1 has the unknown key 'names'"),
        ('[[rules]]\nname = "x"\ntype = "y"', "exactly one"),
        ('[rules]\nname = "x"', r"\[\[rules\]\]"),
        ('integer_io = "yes"', "true or false"),
        ('effort = "hihg"', "Nearest: 'high'"),
        ("version = 4\nnew_key = 1", "version 4.*Upgrade Eightfold"),
        ("target = “tensorrt”", "line 1.*straight quotes"),
        ('qat_layer_mappings = [["this:Zen", "this:Zen"]]', "not loaded"),
        (TEXT.encode("cp1252"), "UTF-8"),
        ('```toml\ntarget = "tensorrt"\n```', "backticks"),
        ('target\N{NO-BREAK SPACE}= "tensorrt"', "no-break spaces"),
        ('weight = "Auto(per_channel=True)"', "settings go in a table"),
        (b"", "empty"),
        (b"#" * (5 << 20), "too large"),
        ("a = " + "[" * 5000, "not valid TOML"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, message):
    with pytest.raises(ef.EightfoldError, match=f"my cönfig.toml.*{message}"):
        loaded(tmp_path, content)


def test_a_users_class_with_one_of_our_names_does_not_replace_ours(tmp_path):
    class MinMax(quanters.QuanterFactory):
        pass

    assert type(loaded(tmp_path, TEXT).weight) is quanters.MinMax
    again = loaded(tmp_path, ef.QuantConfig(MinMax(), quanters.MinMax()).to_toml())
    assert (type(again.activation), type(again.weight)) == (MinMax, quanters.MinMax)


def test_configs_are_compared_by_content_and_not_by_their_text():
    class Table(quanters.QuanterFactory):
        def __init__(self, values):
            super().__init__()
            vars(self)["values"] = values

    def ruled(layer_type):
        config = ef.QuantConfig()
        config.add_type_config(layer_type)
        return config

    zeros, other = (ef.QuantConfig(Table(np.arange(5000) == at)) for at in (-1, 2500))
    assert str(zeros) == str(other) and zeros != other
    assert zeros == ef.QuantConfig(Table(np.zeros(5000, bool)))
    first, second = (type("Block", (), {}) for _ in range(2))
    assert ruled(first) == ruled(first) == ruled("Block")
    assert ruled(first) != ruled(second)


def test_an_unknown_target_is_blamed_on_the_file_only_if_it_is_the_files(tmp_path):
    (path := tmp_path / "typed.toml").write_text('target = "tflite"')
    with pytest.raises(ef.ConfigError, match=r"typed\.toml: There is no target 'tflite'.*litert"):
        ef.quantize("model.onnx", config=path)
    with pytest.raises(ef.ConfigError, match=r"^There is no target 'phone'"):
        ef.quantize("model.onnx", config=path, target="phone")
