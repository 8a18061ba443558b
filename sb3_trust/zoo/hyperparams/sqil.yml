# Name the demonstrations here (`demonstrations: path`) or with `-params demonstrations:path`.
default:
  policy: MlpPolicy
  n_timesteps: 1e5

CartPole-v1: &small
  policy: MlpPolicy
  n_timesteps: 1e4

Acrobot-v1: *small

Pendulum-v1: *small
