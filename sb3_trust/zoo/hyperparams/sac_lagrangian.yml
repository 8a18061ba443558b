# cost_limit comes from the env's metadata. For an env that has none, add `cost_limit: 25` to its entry.
# `demonstrations: path` starts from a controller's episodes.
default:
  policy: MlpPolicy
  n_timesteps: 2.5e5

sb3_trust/Inventory-v0: &applied
  policy: MlpPolicy
  n_timesteps: 3e4

sb3_trust/Heating-v0: *applied

# With many joints, the critics need more width, and noise tips the robot over.
sb3_trust/AntVelocity-v0:
  policy: MlpPolicy
  n_timesteps: 5e5
  target_entropy: -8.0
  policy_kwargs:
    net_arch: [128, 128]

# Its observations are large, so the replay buffer keeps each one once.
sb3_trust/HumanoidVelocity-v0:
  policy: MlpPolicy
  n_timesteps: 2.5e5
  optimize_memory_usage: true
