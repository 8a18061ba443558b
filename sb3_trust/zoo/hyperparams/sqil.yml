# Name the demonstrations here (`demonstrations: path`) or with `-params demonstrations:path`.
default:
  policy: MlpPolicy
  n_timesteps: 1e5
