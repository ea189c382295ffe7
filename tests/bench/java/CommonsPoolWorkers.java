/* SPDX-License-Identifier: MIT */
import org.apache.commons.pool2.BasePooledObjectFactory;
import org.apache.commons.pool2.PooledObject;
import org.apache.commons.pool2.impl.DefaultPooledObject;
import org.apache.commons.pool2.impl.GenericObjectPool;

/** commons-pool2's GenericObjectPool, filled beforehand, with no validation and no evictor. */
final class CommonsPoolWorkers extends Workers<Object> {
    private static final class Factory extends BasePooledObjectFactory<Object> {
        @Override
        public Object create() {
            return new Object();
        }

        @Override
        public PooledObject<Object> wrap(Object slot) {
            return new DefaultPooledObject<>(slot);
        }
    }

    private final GenericObjectPool<Object> pool = new GenericObjectPool<>(new Factory());

    public static void main(String[] arguments) throws Exception {
        new CommonsPoolWorkers().serve();
    }

    @Override
    void fill(int slots) throws Exception {
        pool.setMaxTotal(slots);
        pool.setMaxIdle(slots);
        pool.addObjects(slots);
    }

    @Override
    Object borrow() throws Exception {
        return pool.borrowObject();
    }

    @Override
    void giveBack(Object slot) {
        pool.returnObject(slot);
    }
}
