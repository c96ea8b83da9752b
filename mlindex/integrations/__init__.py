"""`Loader` in training frameworks. Each module needs the framework that it is named after."""
