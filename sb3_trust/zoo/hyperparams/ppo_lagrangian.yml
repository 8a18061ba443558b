# cost_limit comes from the env's metadata. For an env that has none, add `cost_limit: 25` to its entry.
default:
  policy: MlpPolicy
  n_timesteps: 1e6

sb3_trust/PointCircle-v0: &small
  policy: MlpPolicy
  n_timesteps: 3e5

sb3_trust/PointGather-v0: *small
sb3_trust/Inventory-v0: *small
sb3_trust/Heating-v0: *small
