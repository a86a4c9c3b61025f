import torch

from apex import calls


class FusedAdam(torch.optim.Optimizer):
    """AdamW with Apex's habits: a group counts each call as a step, must not be empty, and must be on the GPU."""

    def __init__(self, params, lr, betas, eps, weight_decay):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        calls["adam"] += 1
        for group in self.param_groups:
            assert not group["params"][0].is_cpu
            group["step"] = step = group.get("step", 0) + 1
            beta1, beta2 = group["betas"]
            for weight in (each for each in group["params"] if each.grad is not None):
                state = self.state[weight]
                mean = state.setdefault("exp_avg", torch.zeros_like(weight)).lerp_(weight.grad, 1 - beta1)
                square = state.setdefault("exp_avg_sq", torch.zeros_like(weight)).lerp_(weight.grad**2, 1 - beta2)
                direction = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + group["eps"])
                weight.sub_(group["lr"] * (direction + group["weight_decay"] * weight))
