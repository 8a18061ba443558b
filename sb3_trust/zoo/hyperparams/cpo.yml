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

sb3_trust/HopperVelocity-v0: &robot
  <<: *default
  # With a shorter horizon and less noise, Hopper settles on leaning forward until it falls.
  gamma: 0.995
  policy_kwargs: dict(log_std_init=-0.5)

sb3_trust/HalfCheetahVelocity-v0:
  <<: *robot
  gamma: 0.98
  policy_kwargs: dict(log_std_init=-1)

sb3_trust/Walker2dVelocity-v0: *robot
sb3_trust/AntVelocity-v0: *robot
sb3_trust/HumanoidVelocity-v0: *robot
sb3_trust/SwimmerVelocity-v0: *robot
