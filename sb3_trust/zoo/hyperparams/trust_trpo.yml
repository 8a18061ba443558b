# TRPO takes all of sb3-contrib's arguments with the same meaning, so RL Zoo's trpo.yml also works, by --conf-file.
default:
  policy: MlpPolicy
  n_timesteps: 1e6

CartPole-v1: &small
  policy: MlpPolicy
  n_timesteps: 1e5

Acrobot-v1: *small
Pendulum-v1: *small
