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

# With a long horizon Hopper settles on standing still, and with a short one on leaning until it falls. So the horizon is
# short, and a second limit lets at most half the episodes end in a fall. That and lasting noise lead it to hop.
sb3_trust/HopperVelocity-v0:
  policy: MlpPolicy
  n_timesteps: 1e6
  n_envs: 16
  n_steps: 256
  gamma: 0.98
  gae_lambda: 0.9
  n_critic_updates: 8
  target_kl: 0.02
  min_std: lin_1.5
  policy_kwargs: dict(log_std_init=0.4)
  cost_gamma: 0.99
  cost_limit: {cost: 25, fall: 0.5}
