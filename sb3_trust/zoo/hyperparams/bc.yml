# Name your demonstrations with `-params demonstrations:PATH`, or with a `demonstrations:` key in a copy of this file.
# n_timesteps counts the demonstration steps seen, since BC takes none in the env.
default:
  policy: MlpPolicy
  n_timesteps: 5e5
