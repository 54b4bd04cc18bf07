// What this process may use of its host, cgroup limits included.

#ifndef RINGFOLD_SERVER_WORKER_HOST_H_
#define RINGFOLD_SERVER_WORKER_HOST_H_

#include <cstdint>
#include <string>

namespace ringfold {

int UsableCores();
int64_t UsableMemory();
int64_t ResidentMemory();
std::string HostName();

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_WORKER_HOST_H_
