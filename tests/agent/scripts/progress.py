"""Loops whose progress is read after every step, on a clock that gives each step a second."""

import gc
import json
import sys
import tempfile
import time
from pathlib import Path

import lightning
import msgspec
import torch
import transformers
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, OneCycleLR, SequentialLR
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from stallwatch._monitor.progress import ProgressReader
from stallwatch._probes.passes import passes
from stallwatch._probes.plans import plans
from stallwatch._probes.timeline import timeline
from stallwatch._probes.usual_times import Stoppages

torch.set_num_threads(1)
DATA, FOLDER = torch.randn(40, 4), tempfile.mkdtemp(dir=".")
seen = {}
gc.freeze()


class Watch:
    def __init__(self, name, goes_on=False):
        # As in a new process: another start of torch for each loop would take too long.
        if not goes_on:
            timeline.step, passes.has_loaded_optimizer, plans.read_trainer = 0, False, None
        gc.collect()  # the last loop's optimizer would go on ending the steps
        self.reader, self.readings = ProgressReader(Stoppages()), seen.setdefault(name, [])

    def look(self):
        progress = self.reader.read(len(self.readings))
        self.readings.append(progress and msgspec.structs.asdict(progress))


def loop(name, loader, *, schedule=None, first_epoch=0, saved=None, accumulate=1, stop_at=None):
    watch, model = Watch(name), torch.nn.Linear(4, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = schedule and schedule(optimizer)
    if saved:
        optimizer.load_state_dict(saved[0])
        scheduler and scheduler.load_state_dict(saved[1])
    next(iter(loader))
    validation = DataLoader(DATA, batch_size=1)
    for epoch in range(first_epoch, 2):
        getattr(loader.sampler, "set_epoch", int)(epoch)
        for number, batch in enumerate(loader, 1):
            model(batch).sum().backward()
            if number % accumulate == 0:
                optimizer.step()
                scheduler and scheduler.step()
                watch.look()
            if number == 4:
                kept = iter(validation)
                for _ in range(3):
                    with torch.no_grad():
                        model(next(kept))
                    watch.look()
            if number == stop_at:
                break
        if epoch == 0:
            saved = optimizer.state_dict(), scheduler and scheduler.state_dict()
    return saved


class Stream(IterableDataset):
    def __iter__(self):
        return iter(DATA)


class OwnSampler:
    def __iter__(self):
        return iter(range(40))

    def __len__(self):
        sys.exit("the agent asked the user's sampler for its length")


def one_cycle(optimizer):
    return OneCycleLR(optimizer, 0.1, total_steps=10)


def staged(optimizer):
    return SequentialLR(optimizer, [one_cycle(optimizer), LinearLR(optimizer)], [9])


def linear(total):
    return lambda optimizer: transformers.get_linear_schedule_with_warmup(optimizer, 2, total)


def ten_batches():
    return DataLoader(DATA, batch_size=4, shuffle=True)


saved = loop("loader", ten_batches())
loop("loader resumed", ten_batches(), saved=saved, first_epoch=1)
loop("sharded", DataLoader(DATA, batch_size=2, sampler=DistributedSampler(DATA, 2, 0)))
loop("cut short", DataLoader(DATA, batch_size=1), stop_at=6)
loop("stream", DataLoader(Stream(), batch_size=4))
loop("own sampler", DataLoader(DATA, batch_size=4, sampler=OwnSampler()))
saved = loop("one cycle", ten_batches(), schedule=one_cycle, accumulate=2)
loop(
    "one cycle resumed", ten_batches(), schedule=one_cycle, accumulate=2, saved=saved, first_epoch=1
)
loop("staged", ten_batches(), schedule=staged)
loop("cosine", ten_batches(), schedule=lambda optimizer: CosineAnnealingLR(optimizer, 5))
loop("linear", ten_batches(), schedule=linear(20))
loop("linear outlived", ten_batches(), schedule=linear(8))


class Module(lightning.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.net, self.watch = torch.nn.Linear(4, 1), Watch(name)

    def training_step(self, batch):
        return self.net(batch).sum()

    validation_step = training_step

    def on_train_batch_start(self, *arguments):
        self.watch.look()

    def on_train_epoch_end(self):
        self.watch.look()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def fit(name, loader, resume=None, **options):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        FOLDER, name + "{step}", save_top_k=-1, every_n_train_steps=2
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", callbacks=[saver], **quiet, **options)
    trainer.fit(Module(name), loader, ten_batches(), ckpt_path=resume)


fit("lightning", ten_batches(), max_epochs=3, max_steps=1000, accumulate_grad_batches=3)
fit("lightning resumed", ten_batches(), f"{FOLDER}/lightningstep=8.ckpt", max_epochs=3)
fit("lightning mid-epoch", ten_batches(), f"{FOLDER}/lightningstep=6.ckpt", max_epochs=3)
fit("lightning steps", ten_batches(), max_epochs=50, max_steps=7, accumulate_grad_batches=2)
fit("lightning stream", DataLoader(Stream(), batch_size=4), max_epochs=2, max_time="00:01:00:00")


class Regression(torch.nn.Linear):
    def forward(self, inputs):
        return {"loss": super().forward(inputs).sum()}


class Look(transformers.TrainerCallback):
    def __init__(self, name, holds):
        self.watch, self.holds = Watch(name), holds

    def on_step_end(self, args, state, control, **others):
        self.watch.look()
        if self.holds and state.global_step == 7:
            Path("seen.tmp").write_text(json.dumps(seen))
            Path("seen.tmp").rename("seen.json")
            while not Path("go on").exists():
                time.sleep(0.05)


def train(name, resume=None):
    arguments = transformers.TrainingArguments(
        FOLDER,
        use_cpu=True,
        num_train_epochs=2,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        save_steps=4,
        report_to="none",
        disable_tqdm=True,
    )
    rows, look = [{"inputs": row} for row in DATA], Look(name, holds=bool(resume))
    trainer = transformers.Trainer(
        Regression(4, 1), arguments, train_dataset=rows, callbacks=[look]
    )
    trainer.train(resume)


train("transformers")
plans.trainer_ended_at_step = None  # as after an error that was caught
watch, plain = Watch("abandoned", goes_on=True), torch.optim.SGD([torch.ones(1)])
for _ in range(100):
    plain.step()
    watch.look()
del plain
train("transformers resumed", f"{FOLDER}/checkpoint-4")
