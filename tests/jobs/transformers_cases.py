"""transformers architectures from tiny configs."""

import torch
import transformers as hf

TEXT = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
GROUPED = {**TEXT, "num_key_value_heads": 1}
SPECIAL = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
SEQ2SEQ = {"vocab_size": 50, "d_model": 16, **SPECIAL} | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
}


def text():
    tokens = torch.randint(3, 50, (2, 6))
    return {"input_ids": tokens, "labels": tokens, "attention_mask": torch.tensor([[1] * 6, [1] * 4 + [0] * 2])}


def image():
    return {"pixel_values": torch.randn(2, 3, 16, 16), "labels": torch.tensor([0, 1])}


def spectrogram():
    return {"input_features": torch.randn(2, 8, 20), "labels": torch.randint(3, 50, (2, 4))}


def waveform():
    return {"input_values": torch.randn(2, 400), "labels": torch.randint(3, 50, (2, 4))}


MODELS = {
    "gpt2": (lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, **SPECIAL)), text),
    "llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**GROUPED)), text),
    "bert": (lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT)), text),
    "t5": (
        lambda: hf.T5ForConditionalGeneration(
            hf.T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2, decoder_start_token_id=1)
        ),
        text,
    ),
    "bart": (lambda: hf.BartForConditionalGeneration(hf.BartConfig(**SEQ2SEQ)), text),
    "vit": (lambda: hf.ViTForImageClassification(hf.ViTConfig(**TEXT, image_size=16, patch_size=8)), image),
    "resnet": (
        lambda: hf.ResNetForImageClassification(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])),
        image,
    ),
    "whisper": (
        lambda: hf.WhisperForConditionalGeneration(
            hf.WhisperConfig(**SEQ2SEQ, num_mel_bins=8, max_source_positions=10)
        ),
        spectrogram,
    ),
    "wav2vec2": (
        lambda: hf.Wav2Vec2ForCTC(
            hf.Wav2Vec2Config(
                **TEXT,
                conv_dim=(8, 8),
                conv_stride=(4, 4),
                conv_kernel=(8, 4),
                num_conv_pos_embeddings=4,
                num_conv_pos_embedding_groups=2,
                apply_spec_augment=False,
            )
        ),
        waveform,
    ),
    "mixtral": (lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**GROUPED, num_local_experts=4)), text),
}


def _case(build, inputs):
    def case():
        model = build().train()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

        def step(index):
            model(**inputs()).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return step, lambda: [*model.parameters(), *model.buffers()]

    return case


CASES = {name: _case(*parts) for name, parts in MODELS.items()}
