"""Transformer Engine's Adam. Unlike torch's, it counts steps for each group, and that shapes Megatron's checkpoints."""

from typing import Any

import torch
from torch import Tensor


class FusedAdam(torch.optim.Optimizer):
    """Adam or AdamW with fp32 state, and optional fp32 master weights."""

    def __init__(
        self,
        params: Any,
        *,
        use_decoupled_grad: bool = False,
        master_weight_dtype: object = None,  # Megatron looks for these three by name. All state stays in fp32.
        exp_avg_dtype: object = None,
        exp_avg_sq_dtype: object = None,
        **options: Any,
    ) -> None:
        defaults = {"lr": 1e-3, "bias_correction": True, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
        super().__init__(params, {name: options.get(name, default) for name, default in defaults.items()})
        self.adam_w_mode, self.master_weights = options.get("adam_w_mode", True), options.get("master_weights", False)
        self.use_decoupled_grad, self.store_param_remainders = use_decoupled_grad, False

    def initialize_state(self, parameter: Tensor, *_: object) -> None:
        """Create a parameter's moments, and its master copy if those are kept."""
        state = self.state[parameter]
        state |= {name: torch.zeros_like(parameter, dtype=torch.float32) for name in ("exp_avg", "exp_avg_sq")}
        if self.master_weights:
            state["master_param"] = parameter.detach().to(torch.float32, copy=True)

    def get_unscaled_state(self, parameter: Tensor, name: str) -> Tensor:
        """Return one of a parameter's state tensors, which are never scaled here."""
        return self.state[parameter][name]

    def set_scaled_state(self, parameter: Tensor, name: str, value: Tensor) -> None:
        """Store one of a parameter's state tensors, in fp32."""
        self.state[parameter][name] = value.float()

    @torch.no_grad()
    def step(self, closure: object = None) -> None:
        """Update every parameter that has a gradient."""
        for group in filter(lambda group: group["params"], self.param_groups):
            group["step"] = group.get("step", 0) + 1
            for parameter in group["params"]:
                gradient = getattr(parameter, "decoupled_grad", None) if self.use_decoupled_grad else parameter.grad
                if not self.state[parameter]:
                    self.initialize_state(parameter)
                if gradient is not None:
                    self._update(parameter, gradient.float(), group)

    def _update(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state, (beta1, beta2), step = self.state[parameter], group["betas"], float(group["step"])
        weight = state.get("master_param", parameter)
        if self.adam_w_mode:
            weight.mul_(1 - group["lr"] * group["weight_decay"])
        else:
            gradient = gradient.add(weight, alpha=group["weight_decay"])
        mean = state["exp_avg"].lerp_(gradient, 1 - beta1)
        variance = state["exp_avg_sq"].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        scale = variance.div(1 - beta2**step).sqrt_().add_(group["eps"])
        weight.addcdiv_(mean, scale, value=-group["lr"] / (1 - beta1**step))
        if weight is not parameter:
            parameter.copy_(weight)
