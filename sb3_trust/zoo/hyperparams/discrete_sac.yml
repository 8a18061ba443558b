default:
  policy: MlpPolicy
  n_timesteps: 1e5

LunarLander-v3:
  policy: MlpPolicy
  n_timesteps: 2e5
