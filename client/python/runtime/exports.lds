{
  global: PyInit__engine;
  local: *;
};
