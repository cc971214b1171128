version: 1
description: Safe on any machine; changes nothing that can change a result
