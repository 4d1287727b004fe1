// Messages between the ranks of the stand-in for NCCL. Those to other processes go over Unix
// sockets in the abstract namespace, which leave nothing behind. Each pair's messages keep their
// order.
#pragma once

#include <string>

namespace pipeshard::standin {

// This process's address.
const std::string& OwnAddress();
// Never blocks, and never delivers inside the call.
void Post(const std::string& address, std::string message);
// Waits a short while for the messages posted so far to leave the process.
void FlushPost();

// The receiver defines these. A loss comes after all of that process's messages.
void OnMessage(const std::string& message);
void OnLoss(const std::string& address);

}  // namespace pipeshard::standin
