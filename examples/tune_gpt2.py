"""Tune distilgpt2 with the Trainer of transformers. One line puts its loaders on shmres's workers.

It downloads the model, about 350 MB, and trains for a few steps on sentences that it makes up.
"""

import argparse
import itertools
import random
import tempfile

import transformers

import shmres.torch

MODEL = "distilbert/distilgpt2"
SHIPS = ["Heron", "Marten", "Osprey", "Plover", "Vixen"]
PORTS = ["Bergen", "Cork", "Lisbon", "Riga", "Tunis"]
CARGOES = ["barley", "copper", "salt", "timber", "wool"]


def harbour_log():
    entries = itertools.product(SHIPS, PORTS, CARGOES)
    lines = [f"Log: the {ship} left {port} with {cargo}." for ship, port, cargo in entries]
    random.Random(0).shuffle(lines)
    return lines


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=6)
    steps = parser.parse_args().steps

    shmres.torch.install()  # Or leave this out, and start the program with `shmres run`.

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    rows = [tokenizer(line) for line in harbour_log()]
    with tempfile.TemporaryDirectory() as folder:
        trainer = transformers.Trainer(
            transformers.AutoModelForCausalLM.from_pretrained(MODEL),
            transformers.TrainingArguments(
                folder,
                max_steps=steps,
                learning_rate=3e-4,
                per_device_train_batch_size=4,
                dataloader_num_workers=2,
                use_cpu=True,
                save_strategy="no",
                report_to="none",
            ),
            data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
            train_dataset=rows[8:],
            eval_dataset=rows[:8],
        )
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        after = trainer.evaluate()["eval_loss"]
    print(f"held-out loss {before:.2f} before, {after:.2f} after")


if __name__ == "__main__":
    main()
