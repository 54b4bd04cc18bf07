"""Transformers' Trainer, for processes that share each batch's tokens."""

from typing import Any

import torch
import transformers
from torch import Tensor
from torch.utils.data import DataLoader

from ringfold import _batches, _ranks, _registration
from ringfold._errors import InvalidArgumentError, UnsupportedError


class Trainer(transformers.Trainer):
    """Shards each batch over the group that `ringfold.transformers.register` was given.

    The ranks of a group load the same batches, so a group counts as one device in
    `per_device_train_batch_size`. Several groups of one size train data-parallel.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self._rank = _registration.registered_rank()
        super().__init__(*arguments, **keywords)
        if self._rank is None:
            return
        self._check_options()
        # A group is known by its first process. For each process, this is the index of its group.
        first = self._rank.all_gather(self.args.process_index)[0]
        firsts = _ranks.gather_objects(None, first)
        self._groups = [sorted(set(firsts)).index(x) for x in firsts]
        sizes = [self._groups.count(group) for group in sorted(set(self._groups))]
        if set(sizes) != {self._rank.world} or sum(sizes) != self.args.world_size:
            raise InvalidArgumentError(
                f"the groups have {sizes} ranks; expected equal parts of the Trainer's "
                f"{self.args.world_size} processes"
            )
        self.accelerator.prepare_data_loader = self._prepare_data_loader

    def _check_options(self) -> None:
        others = self.get_tp_size() * self.get_sp_size() * super().get_cp_size()
        for name, is_set in {
            "label_smoothing_factor": self.label_smoother is not None,
            "compute_loss_func": self.compute_loss_func is not None,
            "compute_metrics": self.compute_metrics is not None,
            "dispatch_batches": self.accelerator.dispatch_batches,
            "batch_rebalance": self.args.train_sampling_strategy == "batch_rebalance",
            "DeepSpeed": self.is_deepspeed_enabled,
            "Accelerate's own tensor, context or sequence parallelism": others > 1,
        }.items():
            if is_set:
                raise UnsupportedError(f"a Trainer of sharded sequences cannot take {name}")

    def _prepare_data_loader(
        self, loader: DataLoader[Any], device_placement: bool | None = None
    ) -> Any:
        """As Accelerate's, which would give each process batches of its own."""
        from accelerate.data_loader import prepare_data_loader  # type: ignore[import-untyped]

        accelerator = self.accelerator
        prepared = prepare_data_loader(
            loader,
            accelerator.device,
            num_processes=len(set(self._groups)),
            process_index=self._groups[self.args.process_index],
            split_batches=accelerator.split_batches,
            put_on_device=device_placement is not False,
            rng_types=accelerator.rng_types.copy(),
            dispatch_batches=False,
            even_batches=accelerator.even_batches,
            use_seedable_sampler=accelerator.use_seedable_sampler,
            data_seed=accelerator.dataloader_config.data_seed,
            non_blocking=accelerator.non_blocking,
            use_stateful_dataloader=accelerator.use_stateful_dataloader,
        )
        accelerator._dataloaders.append(prepared)
        return prepared

    def get_cp_size(self) -> int:
        """Trainer divides its counts of examples and labels by this."""
        return super().get_cp_size() if self._rank is None else self._rank.world

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        return super().floating_point_ops(inputs) // self._sharers()

    def _track_num_input_tokens(self, inputs: dict[str, Any]) -> None:
        before = self.state.num_input_tokens_seen
        super()._track_num_input_tokens(inputs)  # type: ignore[no-untyped-call]
        added = self.state.num_input_tokens_seen - before
        self.state.num_input_tokens_seen = before + added // self._sharers()

    def _sharers(self) -> int:
        return 1 if self._rank is None else self._rank.world

    def compute_loss(
        self,
        model: torch.nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        """The mean of this over all processes is the loss, as DDP and the logs expect."""
        if self._rank is not None:
            inputs = _batches.cut(self._rank, inputs)
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        if num_items_in_batch is None:  # Otherwise Trainer has scaled it.
            loss = loss * self._sharers()
        return (loss, outputs) if return_outputs else loss

    def evaluation_loop(
        self,
        dataloader: DataLoader[Any],
        description: str,
        prediction_loss_only: bool | None = None,
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        if self._rank is not None:
            if not (prediction_loss_only or self.args.prediction_loss_only):
                raise UnsupportedError(
                    "a Trainer of sharded sequences gives no predictions, since no rank has all "
                    "the logits: evaluate gives the loss"
                )
            self.gather_function = self._gather_losses
        return super().evaluation_loop(
            dataloader, description, prediction_loss_only, *arguments, **keywords
        )

    def _gather_losses(self, losses: Tensor) -> Tensor:
        """Each group's loss, once for each example. Accelerate's would be each process's."""
        gathered = self.accelerator.gather(losses).view(len(self._groups), -1)
        by_group = gathered[torch.tensor(self._groups).argsort()]
        means: Tensor = by_group.unflatten(0, (-1, self._sharers())).mean(1).flatten()
        state = self.accelerator.gradient_state
        return (
            means[: state.remainder] if state.end_of_dataloader and state.remainder > 0 else means
        )
