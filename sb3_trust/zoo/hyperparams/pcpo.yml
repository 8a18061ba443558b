# cost_limit comes from the env's metadata. For an env that has none, add `cost_limit: 25` to its entry.
default: &default
  policy: MlpPolicy
  n_timesteps: 1e6
  normalize: true
  n_envs: 8
  n_steps: 512
  batch_size: 256

sb3_trust/PointCircle-v0: &point
  policy: MlpPolicy
  n_timesteps: 3e5
  n_envs: 8
  n_steps: 256

sb3_trust/PointGather-v0: *point

# Without strong and lasting noise, Hopper settles on standing still or on leaning until it falls, and never hops.
# A longer horizon favours standing, and a shorter one leaning.
sb3_trust/HopperVelocity-v0:
  <<: *default
  n_envs: 16
  n_steps: 256
  gamma: 0.991
  gae_lambda: 0.9
  target_kl: 0.02
  min_std: lin_2.0
  policy_kwargs: dict(log_std_init=0.6)

sb3_trust/HalfCheetahVelocity-v0:
  <<: *default
  gamma: 0.98
  policy_kwargs: dict(log_std_init=-1)

# The other robots are untuned, and take the default entry.
