# Name your demonstrations with `-params demonstrations:PATH`, or with a `demonstrations:` key in a copy of this file.
default:
  policy: MlpPolicy
  n_timesteps: 1e5
