"""Tiny random models of each family, and transformers as the oracle."""

import random
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 400
END_OF_TURN = 1
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ opening }}{% endif %}"
)
CORPUS = """The quick brown fox jumps over the lazy dog. A relay hands the baton from one runner to
the next, and a server hands pages from one worker to another. System, user and assistant take
turns; every reply streams until it stops, however many requests are waiting behind it."""

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 1000.0, "factor": 4.0}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
    "rms_norm_eps": 0.01,
    "attention_bias": True,
}
QWEN3_MOE = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 128}
# Prompts go past its original context, and past each window below.
YARN = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 64.0,
    "original_max_position_embeddings": 32,
}
MIXED = {"num_hidden_layers": 3, "sliding_window": 19}
MIXED["layer_types"] = ["sliding_attention", "sliding_attention", "full_attention"]
SIGMOID_MOE = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 3,
    "topk_group": 2,
    "moe_intermediate_size": 128,
    "routed_scaling_factor": 1.5,
}
LATENT = {"kv_lora_rank": 48, "qk_rope_head_dim": 8, "qk_nope_head_dim": 20, "v_head_dim": 32}
LATENT |= SIGMOID_MOE | {"num_key_value_heads": 6}
GEMMA4 = MIXED | {"head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 5.0}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
HYBRID_MOE = HYBRID | QWEN3_MOE | {"shared_expert_intermediate_size": 160}
FIRST_FAMILIES = {
    "llama": ("Llama", {"tie_word_embeddings": False}),
    "llama3": ("Llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}),
    "llama-biased": (
        "Llama",
        {"attention_bias": True, "mlp_bias": True, "rope_parameters": LINEAR_ROPE},
    ),
    "mistral": ("Mistral", {"sliding_window": 24}),
    "mistral-layer-types": (
        "Mistral",
        {
            "sliding_window": 24,
            "head_dim": 16,
            "layer_types": ["full_attention", "sliding_attention"],
        },
    ),
    "qwen2": ("Qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
    "qwen3": ("Qwen3", {"head_dim": 64, "num_key_value_heads": 3}),
    "granite": ("Granite", GRANITE | {"mlp_bias": True}),
    "mixtral": ("Mixtral", {"num_local_experts": 4, "sliding_window": 24}),
    "qwen3-moe": ("Qwen3Moe", QWEN3_MOE | {"mlp_only_layers": [0], "norm_topk_prob": False}),
    "granite-moe": ("GraniteMoe", GRANITE | {"num_local_experts": 5, "num_experts_per_tok": 3}),
}
FAMILIES = FIRST_FAMILIES | {
    "qwen3-yarn": ("Qwen3", {"head_dim": 16, "rope_parameters": YARN}),
    "smollm3": ("SmolLM3", MIXED | {"no_rope_layers": [1, 0, 1], "use_sliding_window": True}),
    "phi3": ("Phi3", {"partial_rotary_factor": 0.75, "sliding_window": 22}),
    "ministral3": (
        "Ministral3",
        {"head_dim": 16, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}},
    ),
    "gemma3": (
        "Gemma3Text",
        MIXED | {"head_dim": 24, "query_pre_attn_scalar": 300, "final_logit_softcapping": 5.0},
    ),
    "gemma4-moe": (
        "Gemma4Text",
        GEMMA4
        | {
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "hidden_size_per_layer_input": 0,
        }
        | {
            "enable_moe_block": True,
            "num_experts": 5,
            "top_k_experts": 2,
            "moe_intermediate_size": 128,
        },
    ),
    "gemma4-small": (
        "Gemma4Text",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": VOCAB_SIZE},
    ),
    "gpt-oss": (
        "GptOss",
        MIXED
        | {"head_dim": 16, "num_local_experts": 5, "num_experts_per_tok": 2, "swiglu_limit": 2.0}
        | {"rope_parameters": YARN | {"truncate": False}},
    ),
    "glm4-moe": (
        "Glm4Moe",
        SIGMOID_MOE | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    ),
    "minimax-m2": (
        "MiniMaxM2",
        {"head_dim": 32, "rotary_dim": 16, "num_local_experts": 5, "num_experts_per_tok": 2},
    ),
    "deepseek-v3": (
        "DeepseekV3",
        LATENT
        | {"q_lora_rank": 40, "first_k_dense_replace": 1}
        | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    ),
    "glm4-moe-lite": (
        "Glm4MoeLite",
        LATENT | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False},
    ),
    "qwen3.5": ("Qwen3_5Text", HYBRID | {"attention_bias": True}),
    "qwen3.5-moe": (
        "Qwen3_5MoeText",
        HYBRID_MOE | {"layer_types": ["linear_attention"] * 2 + ["full_attention"]},
    ),
    "qwen3-next": ("Qwen3Next", HYBRID_MOE | {"mlp_only_layers": [0], "norm_topk_prob": False}),
    "through-transformers": ("Cohere2", MIXED | {"logit_scale": 0.5}),
}
# They begin as zeros or ones, which would hide a mistake.
BUFFERS = "e_score_correction_bias", "layer_scalar"


def prompt(length, seed=0):
    return random.Random(f"{length}/{seed}").choices(range(2, VOCAB_SIZE), k=length)


def byte_level_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=CHATML
    )


class Oracle:
    def __init__(self, model):
        self.folder = model
        self.model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        self.model.generation_config.eos_token_id = None
        self._greedy = {}

    def greedy(self, tokens, count, **settings):
        """Runs past the end-of-turn token, as `ignore_eos` does."""
        key = tuple(tokens), count, repr(settings)
        if key not in self._greedy:
            ids = torch.tensor([tokens])
            out = self.model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=count,
                do_sample=False,
                **settings,
            )
            self._greedy[key] = out[0, len(tokens) :].tolist()
        return self._greedy[key]

    @torch.inference_mode()
    def logprobs(self, tokens):
        """Row i is the distribution of the token after position i."""
        return self.model(torch.tensor([tokens])).logits[0].log_softmax(-1)


class TinyModel(Oracle):
    def __init__(self, family, folder, **changes):
        name, particular = FAMILIES[family]
        shape = {
            "vocab_size": VOCAB_SIZE,
            "hidden_size": 96,
            "intermediate_size": 160,
            "num_hidden_layers": 2,
            "num_attention_heads": 6,
            "num_key_value_heads": 2,
            "max_position_embeddings": 2048,
            "bos_token_id": None,
            "pad_token_id": None,
            "eos_token_id": END_OF_TURN,
        }
        torch.manual_seed(0)
        config = getattr(transformers, f"{name}Config")(**shape | particular | changes)
        model = transformers.AutoModelForCausalLM.from_config(config)
        # The usual small weights repeat one token whatever the context, and would hide wrong KV.
        for parameter_name, parameter in model.named_parameters():
            is_gain = "norm" in parameter_name or parameter_name.endswith("scale")
            parameter.data.normal_(mean=float(is_gain), std=0.15)
            if parameter_name.endswith("A_log"):  # so that some heads remember a whole prompt
                parameter.data.uniform_(-5, 0)
        for buffer_name, buffer in model.named_buffers():
            if buffer_name.endswith(BUFFERS):
                buffer.normal_(mean=float("scalar" in buffer_name), std=0.15)
        model.save_pretrained(folder, max_shard_size="200KB" if family == "qwen2" else "1GB")
        byte_level_tokenizer().save_pretrained(folder)
        super().__init__(str(folder))

    def edited(self, folder, edit):
        """Returns the folder of a copy, whose tensors `edit` has changed in place."""
        shutil.copytree(self.folder, folder, dirs_exist_ok=True)
        edit(tensors := load_file(f"{self.folder}/model.safetensors"))
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return str(folder)

    def fine_tuned(self, folder):
        name = "model.layers.0.self_attn.v_proj.weight"
        return Oracle(self.edited(folder, lambda tensors: tensors[name].neg_()))
