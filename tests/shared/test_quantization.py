"""Quantized checkpoints and --quantization, against transformers on the same values."""

import json
import logging
import shutil
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from kvrelay.config.quantization import ONLINE_SCHEMES, QuantizationConfig, read_scheme
from kvrelay.errors import StartupError
from kvrelay.models.registry import read_model_info
from kvrelay.weights.checkpoint import Checkpoint, RandomWeights
from kvrelay.weights.loader import Storage
from kvrelay.weights.quant.online import quantize
from kvrelay.weights.quant.stored import Reader
from kvrelay.weights.quant.values import to_matrix
from kvrelay.weights.shard import WHOLE, Projection, Shard
from kvrelay_kernels import reference
from kvrelay_kernels.reference.gemm import dequantize
from tests.support.engines import Pair, load_model, make_runner, matrices
from tests.support.models import Oracle, prompt
from tests.support.quantized import FORMATS, PROJECTIONS, QuantizedModel, pack_int4, write_copy

SAMPLES = Path(__file__).parent / "int4_samples/samples.safetensors"
CPU = torch.device("cpu"), torch.float32
EXPERT = "model.layers.1.mlp.experts.4.up_proj"
# qwen3-moe has a dense layer and a layer of experts.
CASES = [
    *((format, "qwen3-moe") for format in FORMATS if format != "gptq-act-order"),
    ("ct-fp8-channel", "granite-moe"),
    ("awq", "llama-biased"),
]


@pytest.fixture(scope="module")
def quantized(tiny, tmp_path_factory):
    @cache
    def make(format, family="qwen3-moe", names=PROJECTIONS):
        return QuantizedModel(tiny(family).folder, format, tmp_path_factory.mktemp(format), names)

    return make


def scores(pair, tokens):
    report = pair.report(pair.generate(tokens, 0, score_from=1, top_logprobs=0))
    return torch.tensor([each.value for each in report.logprobs])


def assert_like_its_oracle(model, **options):
    pair, tokens = Pair(model.folder, **options), prompt(40)
    assert pair.tokens(pair.generate(tokens, 6, hand_off=True)) == model.oracle.greedy(tokens, 6)
    expected = model.oracle.logprobs(tokens)[range(39), tokens[1:]]
    torch.testing.assert_close(scores(pair, tokens), expected, atol=1e-4, rtol=0)
    return pair.decode.runner.model


def load(folder, shard=WHOLE, **storage):
    weights = Checkpoint(Path(folder), *CPU)
    model = load_model(read_model_info(Path(folder)), weights, reference, shard, Storage(**storage))
    return model, weights.identity()


@pytest.mark.parametrize(("format", "family"), CASES)
def test_each_format_gives_transformers_tokens_and_stays_packed(quantized, format, family):
    model = assert_like_its_oracle(quantized(format, family))
    assert {matrix.format for layer in model.layers for matrix in matrices(layer)} == {
        model.config.scheme.format
    }
    assert [len(matrices(layer)) for layer in model.layers] == [4, 4]


def test_activation_order_and_a_quantized_head(quantized):
    assert_like_its_oracle(quantized("gptq-act-order", "llama", "(_proj|lm_head).weight"))


def test_a_rank_with_no_head_loads_a_checkpoint_whose_head_is_quantized(quantized):
    folder = quantized("gptq", "llama", "lm_head").folder
    follower, identity = load(folder, Shard(1, 2))
    assert (len(follower.embed_tokens.head.weights()[0]), identity) == (0, load(folder)[1])


def test_a_checkpoint_may_quantize_only_its_experts_and_packs_their_scales(quantized):
    model = assert_like_its_oracle(quantized("ct-mxfp4", "mixtral", r"w\d"), packed_scales=True)
    layouts = [matrix.scale_layout for layer in model.layers for matrix in matrices(layer)]
    assert layouts == ["offsets"] * 4


@pytest.mark.parametrize("method", ["awq", "gptq"])
def test_reader_and_fixtures_agree_with_the_formats_own_library(method, tmp_path):
    samples = load_file(SAMPLES)
    arguments = (samples[name] for name in ("codes", "scales", "zeros", "gptq.g_idx"))
    for suffix, tensor in pack_int4(method, *arguments).items():
        assert torch.equal(tensor, samples[f"{method}.{suffix}"])

    shutil.copy(SAMPLES, tmp_path / "model.safetensors")
    scheme = read_scheme({"quant_method": method, "bits": 4, "group_size": 32})
    whole = Projection.whole(f"{method}.weight", 32, 96)
    codes = Reader(Checkpoint(tmp_path, *CPU), scheme, whole).read()
    order = slice(None) if codes.order is None else codes.order
    expected = samples[f"{method}.unpacked"][:, order].float()
    assert torch.equal(dequantize(to_matrix([codes], torch.float32)).T, expected)


def round_trip(weights, scheme):
    return dequantize(to_matrix([quantize(weights, scheme)], weights.dtype)).T


@pytest.mark.parametrize(
    ("format", "scheme"),
    [
        ("ct-mxfp4", ONLINE_SCHEMES["mxfp4"]),
        ("ct-w4a16-zeros", QuantizationConfig("int4", 32, has_zeros=True)),
        ("ct-w4a16", QuantizationConfig("int4", 32)),
        ("ct-fp8-channel", QuantizationConfig("fp8", 0)),
    ],
)
def test_quantizing_on_load_rounds_as_compressed_tensors_does(format, scheme):
    torch.manual_seed(0)
    weights = torch.randn(64, 128) * torch.logspace(-4, 2, 64)[:, None]
    weights[5, :32] = 0
    torch.testing.assert_close(round_trip(weights, scheme), FORMATS[format](weights)[1])


@pytest.mark.parametrize("format", ONLINE_SCHEMES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_groups_of_zeros_or_of_one_sign_quantize_well(format, dtype):
    weights = torch.tensor([0, 1e-7, 3.0, -200.0], dtype=dtype)[:, None].repeat(1, 160)
    restored = round_trip(weights, ONLINE_SCHEMES[format])
    torch.testing.assert_close(restored, weights.float(), atol=1e-7, rtol=0.05)


@pytest.mark.parametrize(("format", "error"), [("fp8", 0.2), ("int4", 0.7), ("mxfp4", 0.7)])
def test_quantization_flag_shrinks_the_weights_and_names_other_pages(tiny, format, error):
    folder, tokens = tiny("qwen3-moe").folder, prompt(100)
    plain, pair = Pair(folder), Pair(folder, quantization=format)
    assert 0 < (scores(pair, tokens) - scores(plain, tokens)).abs().mean() < error
    assert pair.decode.runner.fingerprint != plain.decode.runner.fingerprint
    model = pair.decode.runner.model
    assert model.weight_bytes < 0.5 * plain.decode.runner.model.weight_bytes


@pytest.mark.parametrize("format", [None, *ONLINE_SCHEMES])
def test_the_estimate_before_loading_is_close(tiny, format):
    config = read_model_info(Path(tiny("qwen3-moe").folder))
    config = replace(config, hidden_size=256, intermediate_size=384, head_dim=64)
    weights = RandomWeights(torch.device("cpu"), torch.bfloat16)
    model = load_model(config, weights, reference, storage=Storage(format))
    assert model.weight_bytes == pytest.approx(config.weight_bytes(2, format), rel=0.01)


def test_packed_scales_change_the_bytes_held_and_nothing_else(tiny):
    folder, tokens = tiny("mixtral").folder, prompt(40)
    pairs = [Pair(folder, quantization="mxfp4", packed_scales=each) for each in (False, True)]
    assert torch.equal(*(scores(pair, tokens) for pair in pairs))
    off, on = (pair.decode.runner for pair in pairs)
    assert off.fingerprint == on.fingerprint
    held = [matrix for layer in off.model.layers for matrix in matrices(layer)]
    saved = sum(matrix.scales.numel() // 2 - matrix.shape[0] for matrix in held)
    assert off.model.weight_bytes - on.model.weight_bytes == saved > 0


def test_packed_scales_say_so_when_there_are_none(llama, caplog):
    with caplog.at_level(logging.WARNING):
        make_runner(llama.folder, packed_scales=True, quantization="int4")
    assert "--packed-scales has no effect" in caplog.text


def test_dummy_weights_take_the_format_that_the_config_names(quantized):
    model = make_runner(quantized("awq").folder, load_format="dummy").model
    assert {(each.format, each.group_size) for each in matrices(model.layers[1])} == {("int4", 32)}


@pytest.mark.parametrize(
    ("format", "family", "quantization"),
    [
        *((*case, None) for case in CASES),
        *((None, "qwen3-moe", each) for each in ONLINE_SCHEMES),
        (None, "granite-moe", None),
    ],
)
def test_ranks_add_up_to_the_whole_and_share_its_identity(
    tiny, quantized, format, family, quantization
):
    folder = quantized(format, family).folder if format else tiny(family).folder
    whole, identity = load(folder, quantization=quantization)
    shards = [Shard(rank, 2) for rank in range(2)]
    ranks, identities = zip(
        *(load(folder, s, quantization=quantization) for s in shards), strict=True
    )
    assert set(identities) == {identity}

    def mlp(layer):
        return layer.mlp(x)

    x = torch.randn(5, 96)
    for layer, *parts in zip(whole.layers, *(rank.layers for rank in ranks), strict=True):
        torch.testing.assert_close(sum(map(mlp, parts)), mlp(layer), atol=1e-4, rtol=0)
        halves = [
            part.attention.output(half.contiguous())
            for part, half in zip(parts, x.chunk(2, 1), strict=True)
        ]
        torch.testing.assert_close(sum(halves), layer.attention.output(x))
        qkv = zip(*(part.attention.qkv(x).split([48, 16, 16], 1) for part in parts), strict=True)
        torch.testing.assert_close(torch.cat(sum(qkv, ()), 1), layer.attention.qkv(x))


@pytest.mark.parametrize("format", ["ct-mxfp4", "awq"])
def test_every_tensor_that_is_held_is_kept_once(quantized, format):
    kept = []
    model, _ = load(
        quantized(format).folder, packed_scales=True, keep=lambda each: kept.append(each) or each
    )
    assert sum(each.nbytes for each in kept) == model.weight_bytes
    assert len({each.data_ptr() for each in kept}) == len(kept)
    assert all(each.is_contiguous() for each in kept)


def edited(model, tmp_path, edit):
    folder = Path(shutil.copytree(model.folder, tmp_path / "edited"))
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


@pytest.mark.parametrize(
    ("format", "suffix"),
    [
        ("fp8-blocks", "weight_scale_inv"),
        ("ct-fp8-channel", "weight_scale"),
        ("ct-w4a16", "weight_scale"),
        ("ct-w4a16", "weight_packed"),
        ("ct-w4a16-zeros", "weight_zero_point"),
        ("ct-mxfp4", "weight_scale"),
        ("awq", "scales"),
        ("gptq", "qzeros"),
    ],
)
def test_one_experts_missing_or_misshapen_tensor_is_named(quantized, format, suffix, tmp_path):
    name, model = f"{EXPERT}.{suffix}", quantized(format)
    with pytest.raises(StartupError, match=f"no tensor {name}"):
        make_runner(edited(model, tmp_path / "a", lambda tensors: tensors.pop(name)))
    with pytest.raises(StartupError, match=f"tensor {name} is .* but config.json calls for"):
        make_runner(edited(model, tmp_path / "b", lambda all: all.update({name: all[name][1:]})))


@pytest.mark.parametrize("suffix", ["qweight", "qzeros", "scales"])
def test_the_identity_follows_every_packed_tensor(quantized, suffix, tmp_path):
    model = quantized("awq")
    folder = edited(model, tmp_path, lambda tensors: tensors[f"{EXPERT}.{suffix}"].add_(1))
    assert load(folder)[1] != load(model.folder)[1]


@pytest.mark.parametrize(
    ("arguments", "settings", "cause"),
    [
        (("awq",), {"quantization": "fp8"}, "--quantization fp8 .* int4 already"),
        (("awq",), {"shard": Shard(0, 6)}, "cut only at multiples of 64"),
        (("awq", "llama", "q_proj"), {}, "q_proj.weight is quantized and .*v_proj.weight is not"),
        (("gptq-act-order",), {}, "activation order .* experts"),
        (("gptq-act-order", "llama"), {"shard": Shard(1, 2)}, "g_idx .*size must be 1"),
    ],
)
def test_what_cannot_be_run_says_why(quantized, arguments, settings, cause):
    with pytest.raises(StartupError, match=cause):
        load(quantized(*arguments).folder, **settings)


def groups(format="pack-quantized", **changes):
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}
    config_groups = {"0": {"weights": weights | changes}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": config_groups}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "quantization 'bitsandbytes'"),
        ({"quant_method": "gptq", "bits": 8}, "gptq bits 8"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "awq", "version": "gemv"}, "awq version 'gemv'"),
        ({"quant_method": "awq", "group_size": 24}, "groups of 1 by 24"),
        ({"quant_method": "awq", "group_size": "128"}, "not valid"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "not valid"),
        ({"quant_method": "compressed-tensors"}, "not valid.*config_groups"),
        ("awq", "not valid"),
        (groups(num_bits=2), "'int2 pack-quantized'"),
        (groups(num_bits=8, symmetric=False), "int8 pack-quantized with symmetric"),
        ({"quant_algo": "W4A8_AWQ"}, "modelopt quant_algo 'W4A8_AWQ'"),
        (groups(strategy="tensor_group"), "strategy 'tensor_group'"),
        (groups() | {"transform_config": {"config_groups": {}}}, "transform"),
        (groups() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (groups() | {"config_groups": {}}, "in 0 ways"),
    ],
)
def test_a_quantization_that_is_not_supported_is_named(llama, config, cause, tmp_path):
    plain = json.loads(Path(llama.folder, "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(plain | {"quantization_config": config}))
    with pytest.raises(StartupError, match=cause):
        read_model_info(tmp_path)


def large_then_small(folder, capture=None, **options):
    """The logprobs of a batch of three, which follows a batch that fills a larger graph."""
    pair = Pair(folder, overlap_scheduling=True, max_step_tokens=32, **options)
    if capture:
        pair.decode.runner.capture_graphs(capture)
    for lengths in ((16, 15), (1, 2, 4)):
        ids = [pair.submit(prompt(length), 2, top_logprobs=0) for length in lengths]
        pair.settle()
    updates = [update for id in ids for update in pair.updates[id]]
    values = torch.tensor([each.value for update in updates for each in update.logprobs])
    assert values.isfinite().all()
    assert len(values) == 6
    return values


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # padding rows hold garbage
@pytest.mark.parametrize(
    "kernels", ["torch", pytest.param("triton", marks=[pytest.mark.interpreter, pytest.mark.slow])]
)
def test_a_large_batch_then_a_small_padded_one(quantized, kernels):
    folder = quantized("awq").folder
    padded = large_then_small(folder, lambda forward: forward, kernels=kernels)
    torch.testing.assert_close(padded, large_then_small(folder), atol=1e-4, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8-blocks", "awq", "ct-mxfp4"])
def test_on_a_gpu_in_graphs(quantized, format):
    model = quantized(format)
    assert_like_its_oracle(model, device="cuda", overlap_scheduling=True, packed_scales=True)
    runs = [large_then_small(model.folder, device="cuda", cuda_graphs=on) for on in (True, False)]
    torch.testing.assert_close(*runs, atol=1e-4, rtol=0)


def test_gpt_oss_loads_its_own_layout_of_mxfp4(tiny, tmp_path):
    source = tiny("gpt-oss").folder
    plain = load_file(f"{source}/model.safetensors")
    packed, generator = dict(plain), torch.Generator().manual_seed(0)
    for name in [each for each in plain if each.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = packed.pop(name).shape
        shape = experts, outputs, inputs // 32
        blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(121, 124, shape, generator=generator, dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    config = {"quant_method": "mxfp4"}
    model = SimpleNamespace(
        folder=write_copy(source, tmp_path / "packed", packed, quantization_config=config),
        oracle=Oracle(write_copy(source, tmp_path / "plain", plain)),
    )
    loaded = assert_like_its_oracle(model, packed_scales=True)
    assert [each.scale_layout for each in matrices(loaded.layers[0])] == ["offsets"] * 2


def test_modelopt_may_mix_formats_and_say_so_only_in_its_own_file(tiny, tmp_path):
    first = QuantizedModel(
        tiny("qwen3-moe").folder, "modelopt-fp8", tmp_path / "a", "self_attn.*_proj.weight"
    )
    both = QuantizedModel(
        first.oracle.folder, "modelopt-nvfp4", tmp_path / "b", "mlp.*_proj.weight"
    )
    attention = {
        k: v for k, v in load_file(f"{first.folder}/model.safetensors").items() if "attn" in k
    }
    tensors = load_file(f"{both.folder}/model.safetensors") | attention
    both.folder = write_copy(first.oracle.folder, tmp_path / "c", tensors)
    layers = {"attention": {"quant_algo": "FP8"}, "mlp": {"quant_algo": "W4A16_NVFP4"}}
    own = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    Path(both.folder, "hf_quant_config.json").write_text(json.dumps(own))
    model = assert_like_its_oracle(both)
    assert [each.format for each in matrices(model.layers[1])] == ["fp8", "fp8", "nvfp4", "nvfp4"]


def test_a_latent_and_fused_projections_may_be_quantized(quantized):
    assert_like_its_oracle(quantized("ct-fp8-channel", "deepseek-v3", r"_proj(_with_mqa)?\.weight"))
    assert_like_its_oracle(quantized("awq", "phi3"))


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_checkpoints_scales_keep_large_keys_and_values_within_fp8(tiny, tmp_path, family):
    """Scaling by powers of two, with scales to match, must leave the same codes in the pool."""

    def enlarge(tensors):
        for layer in range(2):
            prefix = f"model.layers.{layer}.self_attn"
            stem = "norm" if family == "qwen3" else "proj"
            for name, factor in {
                f"k_{stem}": 256,
                f"q_{stem}": 1 / 256,
                "v_proj": 1024,
                "o_proj": 1 / 1024,
            }.items():
                tensors[f"{prefix}.{name}.weight"] *= factor
            tensors[f"{prefix}.k_proj.k_scale"] = torch.tensor(256.0)
            tensors[f"{prefix}.v_proj.v_scale"] = torch.tensor(1024.0)

    model = tiny(family)
    usual, large = (
        Pair(x, kv_cache_dtype="fp8") for x in (model.folder, model.edited(tmp_path, enlarge))
    )
    torch.testing.assert_close(scores(large, prompt(40)), scores(usual, prompt(40)))


@pytest.mark.parametrize("family", ["qwen3.5-moe", "qwen3-next"])
def test_a_hybrid_model_whose_gates_are_left_plain(quantized, family):
    model = assert_like_its_oracle(
        quantized("ct-fp8-channel", family, r"(_proj|_qkvz?|_z)\.weight$")
    )
    net = model.layers[0].attention
    assert (net.qkvz.matrix.format, net.gates.matrix.format) == ("fp8", "plain")
