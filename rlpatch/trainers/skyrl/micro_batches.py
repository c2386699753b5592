"""SkyRL's micro-batches: dicts of left-padded tensors, and of its own ragged containers."""

import contextlib
import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from rlpatch.core.bindings import swapped
from rlpatch.planning.regrouping import Outline
from rlpatch.seams import Row
from rlpatch.trainers.results import image_patches, tensors_as_stock, tensors_by_row, with_images

WORKERS = "skyrl.backends.skyrl_train.workers"
WRAPPER = f"{WORKERS}.megatron.megatron_model_wrapper"
PACKED_ENTROPIES = ("vocab_parallel_entropy_packed_sequences", "from_parallel_hidden_to_entropy_packed_sequences")
OUTPUTS, IMAGES = "loss_fn_outputs", ("pixel_values", "image_grid_thw")


@dataclass(frozen=True)
class Dicts:
    """The policy loss is a plain sum. The KL is a mean over a micro-batch's rows, and the entropy over its tokens."""

    training: bool

    def outline(self, micro_batch: Any) -> list[Outline]:
        attended, grids = micro_batch["attention_mask"], micro_batch.get("image_grid_thw")
        lengths, none = attended.sum(-1).tolist(), [0] * len(attended)
        patches = none if grids is None else [image_patches({"grid_thw": each}) for each in grids.tensors]
        scored = attended[:, -micro_batch["num_actions"] :].sum(-1).tolist()
        if not self.training:
            return list(map(Outline, lengths, scored, none, map(bool, none), patches))
        mask = micro_batch["loss_mask"] != 0
        dead = (~(mask & (micro_batch["advantages"] != 0)).any(-1)).tolist()
        scored = (mask.cumsum(-1) > 0).sum(-1).tolist()
        counted = mask.sum(-1).tolist()
        return list(
            map(Outline, lengths, scored, counted, dead, patches, (each / (sum(counted) or 1) for each in counted))
        )

    def tokens(self, micro_batch: Any) -> list[Any]:
        ids, attended = (micro_batch[key].cpu().numpy() for key in ("sequences", "attention_mask"))
        images = {key: micro_batch[key].tensors for key in IMAGES if micro_batch.get(key) is not None}
        return [
            with_images(ids[row][attended[row].astype(bool)], {key: each[row] for key, each in images.items()})
            for row in range(len(ids))
        ]

    def log_probs(self, output: Any, result: Any, micro_batch: Any) -> list[Any]:
        import torch

        rows = [torch.tensor(each["logprobs"]) for each in result[OUTPUTS]] if self.training else result["log_probs"]
        scored = (min(each.scored, each.length - 1) for each in self.outline(micro_batch))
        return [row[len(row) - min(count, len(row)) :].cpu() for row, count in zip(rows, scored, strict=True)]

    def counted_tokens(self, micro_batch: Any) -> int:
        return int(micro_batch["num_tokens_local"])

    def split(self, micro_batch: Any, count: int) -> list[Row]:
        rows = len(micro_batch["sequences"])
        columns = {key: value for key, value in micro_batch.items() if hasattr(value, "__len__")}
        origin: dict[str, Any] = {"shared": {key: value for key, value in micro_batch.items() if key not in columns}}
        if self.training:
            real = max(micro_batch.get("num_real_microbatches", count), 1)
            origin |= {"row": 1 / (real * rows), "token": 1 / (real * max(float(micro_batch["loss_mask"].sum()), 1))}
        return [Row({key: each[row : row + 1] for key, each in columns.items()}, origin) for row in range(rows)]

    def join(self, rows: list[Row], count: int, is_whole: bool, like: Any) -> Any:
        import torch

        joined, device = dict(rows[0].origin["shared"]), like["sequences"].device
        for key, first in rows[0].fields.items():
            concatenate = torch.cat if isinstance(first, torch.Tensor) else type(first).cat
            joined[key] = concatenate([row.fields[key].to(device) for row in rows])
        if self.training and not is_whole:
            joined |= {"num_microbatches": count, "num_real_microbatches": count}
        return joined

    @contextlib.contextmanager
    def weighing(self, rows: list[Row], count: int) -> Iterator[None]:
        module = sys.modules[WRAPPER]
        own_mean = module.masked_mean

        def weights(kind: str, device: Any) -> Any:
            each = [count * row.origin[kind] * row.stands_for for row in rows]
            return sys.modules["torch"].tensor(each, device=device)

        def mean(values: Any, mask: Any, dim: int | None = None) -> Any:
            if dim is None:
                return ((values * mask).sum(-1) * weights("token", values.device)).sum()
            return own_mean(values, mask, dim) * weights("row", values.device) * len(rows)

        def entropy(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(own).bind(*args, **kwargs)
            weighted = (mask := given.arguments["loss_mask"]) * weights("token", mask.device)[:, None]
            # SkyRL divides by their sum, but by no less than 1.
            given.arguments["loss_mask"] = weighted / weighted.max().clamp(min=1e-30)
            return tuple(each * weighted.sum() for each in own(*given.args, **given.kwargs))

        with contextlib.ExitStack() as stack:
            stack.enter_context(swapped(module, "masked_mean", mean))
            for name in vars(module).keys() & PACKED_ENTROPIES:
                stack.enter_context(swapped(module, name, functools.partial(entropy, getattr(module, name))))
            yield

    def by_row(self, result: Any, rows: int) -> list[Any]:
        return list(result.get(OUTPUTS) or [None] * rows) if self.training else tensors_by_row(result, rows)

    def as_stock(self, results: list[Any], by_row: list[list[Any]], share: float) -> list[Any]:
        if not self.training:
            return tensors_as_stock(results[0], by_row)
        metrics = defaultdict(list)
        for name, value in (each for result in results for each in result.items() if each[0] != OUTPUTS):
            metrics[name].append(value * share if name.endswith("clip_ratio") else value)  # dead rows never clip
        merged = sys.modules[f"{WORKERS}.worker_utils"].reduce_metrics(metrics, sum_loss_metrics=True)
        outputs = [{OUTPUTS: [{"logprobs": []} if row is None else row for row in rows]} for rows in by_row]
        return [outputs[0] | merged, *outputs[1:]]
