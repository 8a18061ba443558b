# TRPO takes all of sb3-contrib's arguments with the same meaning, so RL Zoo's trpo.yml also works, by --conf-file.
default: &default
  policy: MlpPolicy
  n_timesteps: 1e6
  n_envs: 4
  n_steps: 1024

CartPole-v1:
  policy: MlpPolicy
  n_timesteps: 1e5
  n_envs: 4
  n_steps: 256
  batch_size: 256

Acrobot-v1:
  <<: *default
  n_timesteps: 1e5
  n_steps: 512

Pendulum-v1:
  <<: *default
  n_timesteps: 1e5
  n_steps: 512
  gamma: 0.9
  target_kl: 0.02

sb3_trust/PointCircle-v0:
  policy: MlpPolicy
  n_timesteps: 3e5
  n_envs: 4
  n_steps: 512
