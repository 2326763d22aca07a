"""The loaders that Feedline is measured against, each with its fastest settings. All but tf.data have an environment
of their own, without Feedline."""
