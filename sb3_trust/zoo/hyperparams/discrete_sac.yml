# The constructor's defaults serve most small tasks as they are.
default: &default
  policy: MlpPolicy
  n_timesteps: 1e5

CartPole-v1:
  <<: *default
  n_timesteps: 5e4

Acrobot-v1:
  <<: *default

# At the default entropy the lander learns to hover, and must then rest for many steps to learn what landing pays.
LunarLander-v3:
  <<: *default
  n_timesteps: 2e5
  n_envs: 8
  train_freq: 1
  gradient_steps: 2
  learning_rate: 2e-3
  buffer_size: 50000
  n_steps: 8
  tau: 0.05
  target_entropy: 0.1
  policy_kwargs: "dict(net_arch=[128, 128])"
