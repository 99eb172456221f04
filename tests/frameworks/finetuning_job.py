"""Fine-tunes a tiny Llama with peft and TRL, captured and then plain for each case:  finetuning_job.py FOLDER CASE...

Every case trains on the same global batches whatever the number of ranks.
"""

import gc
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import gradcapture

if __name__ == "__main__":  # Its tests import it, and other tests download a model.
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")  # TRL reports each trainer that is made

STEPS = 3
CAPTURED = [0, 2]
BATCH = 8
ACCUMULATION = 2
NEW_TOKENS = 3
WORDS = ["<pad>", "<eos>", *"abcdefghijklmn"]


def make_tokenizer():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: id for id, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def make_model(seed=0):
    import transformers

    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=8,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.3,
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=1,
    )
    return transformers.LlamaForCausalLM(config)


def lora_config():
    import peft

    return peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")


def random_tokens(length, seed):
    return torch.randint(2, len(WORDS), (STEPS * BATCH, length), generator=torch.Generator().manual_seed(seed)).tolist()


def random_texts(length, seed):
    return ["".join(f" {WORDS[token]}" for token in row) for row in random_tokens(length, seed)]


def arguments():
    return {
        "output_dir": "trainer_output",
        "max_steps": STEPS,
        "per_device_train_batch_size": BATCH // ACCUMULATION // dist.get_world_size(),
        "gradient_accumulation_steps": ACCUMULATION,
        "learning_rate": 0.01,
        "use_cpu": True,
        "bf16": False,
        "ddp_backend": "gloo",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def lora():
    import datasets
    import peft
    import transformers

    tokens = random_tokens(5, seed=1)
    return transformers.Trainer(
        peft.get_peft_model(make_model(), lora_config()),
        transformers.TrainingArguments(**arguments()),
        train_dataset=datasets.Dataset.from_dict({"input_ids": tokens, "labels": tokens}),
    )


def preferences():
    import datasets

    texts = {"prompt": random_texts(3, seed=1), "chosen": random_texts(2, seed=2), "rejected": random_texts(2, seed=3)}
    return datasets.Dataset.from_dict(texts)


def dpo():
    import trl

    return trl.DPOTrainer(
        make_model(),
        ref_model=make_model(seed=1),
        args=trl.DPOConfig(**arguments()),
        train_dataset=preferences(),
        processing_class=make_tokenizer(),
    )


def dpo_lora():
    """The reference is the same model with its adapters switched off."""
    import trl

    return trl.DPOTrainer(
        make_model(),
        args=trl.DPOConfig(**arguments()),
        train_dataset=preferences(),
        processing_class=make_tokenizer(),
        peft_config=lora_config(),
    )


def grpo():
    import datasets
    import trl

    def reward(completion_ids, **_):
        return [float(sum(tokens)) for tokens in completion_ids]

    return trl.GRPOTrainer(
        make_model(),
        reward_funcs=reward,
        args=trl.GRPOConfig(**arguments(), num_generations=2, max_completion_length=NEW_TOKENS, beta=0.1),
        train_dataset=datasets.Dataset.from_dict({"prompt": random_texts(3, seed=1)}),
        processing_class=make_tokenizer(),
        peft_config=lora_config(),
    )


TRAINERS = {"lora": lora, "dpo": dpo, "dpo_lora": dpo_lora, "grpo": grpo}
CASES = (*TRAINERS, "grpo_callback")
"""Those without the callback tell gradcapture nothing about the job, as under `gradcapture run`."""


def train(case, folder=None):
    """Returns the bytes of the weights and of the random state."""
    from gradcapture.integrations.transformers import CaptureCallback

    trainer = TRAINERS[case.removesuffix("_callback")]()
    settings = {"dir": str(folder), "steps": CAPTURED, "tensors": True, "formats": [], "strict": True}
    hook = None
    if folder and case.endswith("_callback"):
        trainer.add_callback(CaptureCallback(settings))
    elif folder:
        hook = gradcapture.attach(config=settings)
    trainer.train()
    if hook:
        hook.close()
    return [tensor.detach().numpy().tobytes() for tensor in (*trainer.model.parameters(), torch.get_rng_state())]


def main(folder, *cases):
    """One process is only a reference, so it does not train plain."""
    import trl.trainer.dpo_trainer  # noqa: F401

    gc.freeze()  # each trainer collects garbage, and so does `attach`
    dist.init_process_group("gloo")
    captured = {case: train(case, Path(folder, case)) for case in cases}
    if dist.get_world_size() > 1:
        unchanged = {case: train(case) == captured[case] for case in cases}
        Path(folder, f"unchanged{dist.get_rank()}.json").write_text(json.dumps(unchanged))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
