"""Tiny Hugging Face models with random weights, and processors that need no download."""

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY = 260
END, PAD = 256, 257
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": END, "eos_token_id": END, "pad_token_id": PAD}
BLOCKS = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "initializer_range": 0.1,
}
GROUPED = {**TOKENS, **BLOCKS, "num_key_value_heads": 2}
BOTH_SIDES = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 64}.items()
}


def tokenizer():
    """One token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    raw = Tokenizer(models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    raw.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    raw.decoder = decoders.ByteLevel()
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=raw,
        eos_token="<end>",
        pad_token="<pad>",
        chat_template=TEMPLATE,
        model_max_length=96,
    )


def _whisper():
    config = tf.WhisperConfig(
        **TOKENS,
        **BOTH_SIDES,
        d_model=32,
        max_source_positions=50,
        max_target_positions=32,
        decoder_start_token_id=258,
        begin_suppress_tokens=None,
        init_std=0.1,
    )
    extractor = tf.WhisperFeatureExtractor(chunk_length=1)
    return tf.WhisperForConditionalGeneration(config), extractor


def _t5():
    sizes = {"d_model": 128, "d_kv": 64, "d_ff": 256, "num_layers": 1, "num_heads": 2}
    config = tf.T5Config(**TOKENS, **sizes, decoder_start_token_id=PAD)
    return tf.T5ForConditionalGeneration(config), tokenizer()


def _wav2vec2():
    stem = {"conv_dim": (16, 16), "conv_stride": (10, 8), "conv_kernel": (10, 8)}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    config = tf.Wav2Vec2Config(**BLOCKS, **stem, **positions)
    return tf.Wav2Vec2ForCTC(config), tf.Wav2Vec2FeatureExtractor()


MODELS = {
    "llama": lambda: (
        tf.LlamaForCausalLM(
            tf.LlamaConfig(**GROUPED | {"num_hidden_layers": 2}, tie_word_embeddings=True)
        ),
        tokenizer(),
    ),
    "gpt2": lambda: (
        tf.GPT2LMHeadModel(
            tf.GPT2Config(**TOKENS, n_embd=64, n_layer=1, n_head=4, initializer_range=0.1)
        ),
        tokenizer(),
    ),
    "mistral": lambda: (
        tf.MistralForCausalLM(tf.MistralConfig(**GROUPED, sliding_window=6)),
        tokenizer(),
    ),
    "mixtral": lambda: (
        tf.MixtralForCausalLM(tf.MixtralConfig(**GROUPED, num_local_experts=4)),
        tokenizer(),
    ),
    "mamba": lambda: (
        tf.MambaForCausalLM(tf.MambaConfig(**TOKENS, hidden_size=32, num_hidden_layers=1)),
        tokenizer(),
    ),
    "t5": _t5,
    "whisper": _whisper,
    "bert": lambda: (
        tf.BertForSequenceClassification(tf.BertConfig(**TOKENS, **BLOCKS, num_labels=3)),
        tokenizer(),
    ),
    "vit": lambda: (
        tf.ViTForImageClassification(
            tf.ViTConfig(**BLOCKS, image_size=32, patch_size=8, num_labels=5)
        ),
        tf.ViTImageProcessorPil(size={"height": 32, "width": 32}),
    ),
    "wav2vec2": _wav2vec2,
}


def made(kind):
    torch.manual_seed(0)
    model, processor = MODELS[kind]()
    return model.eval(), processor


def saved(kind, folder):
    for part in made(kind):
        part.save_pretrained(folder)
    return folder
