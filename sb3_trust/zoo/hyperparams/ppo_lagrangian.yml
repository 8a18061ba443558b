# cost_limit comes from the env's metadata. For an env that has none, add `cost_limit: 25` to its entry.
default: &default
  policy: MlpPolicy
  n_timesteps: 1e6
  n_envs: 8
  n_steps: 512
  batch_size: 256

sb3_trust/PointCircle-v0: &point
  policy: MlpPolicy
  n_timesteps: 3e5
  n_envs: 8
  n_steps: 256
  batch_size: 256

sb3_trust/PointGather-v0: *point

# cpo.yml says why falls are limited too.
sb3_trust/HopperVelocity-v0:
  <<: *default
  n_envs: 16
  n_steps: 256
  learning_rate: 3e-4
  gamma: 0.98
  gae_lambda: 0.9
  policy_kwargs: dict(log_std_init=0)
  cost_gamma: 0.99
  cost_limit: {cost: 25, fall: 0.5}

# The other robots are untuned, and take the default entry.
