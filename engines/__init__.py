"""The engines that a model trains under, a file each, and what they share: precision, schedule and random state."""
