#include "daemon/pool/observer.h"

struct pool_observer pool_observer;
