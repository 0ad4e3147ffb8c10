// What the nodes of a TensorFlow graph do when they run. tensorflow_ops.cpp declares them.
#pragma once

#include "bridges/tensorflow_api.h"
#include "engine/operation.h"

namespace roundel::tf {

// A node, with its attributes read once. The request lacks only its tensors.
struct Node {
  Request request;
  bool per_iteration = false;  // Iterations of a loop may overlap, so each needs its own name.
  std::string question;        // Queries only.
};

Node* create_collective(Construction* construction, Kind kind);
Node* create_watch(Construction* construction);
Node* create_query(Construction* construction);

void run_collective(void* node, Context* context, Done* done);
void run_count_step(void* node, Context* context);
void run_has_changed(void* node, Context* context);
void run_query(void* node, Context* context);

}  // namespace roundel::tf
