# One env, because ACER makes as many updates for a step of eight envs as for a step of one.
default:
  policy: MlpPolicy
  n_timesteps: 5e5
